"""Measures the coordinator's bounds under faults and overload, on its default settings."""
