"""The coordinator's gRPC service."""
