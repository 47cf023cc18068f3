"""Generated from protos/amends/v1 by `make stubs`."""
