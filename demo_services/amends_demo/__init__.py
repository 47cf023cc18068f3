"""Example services, and the `amends demo` command that runs them."""
