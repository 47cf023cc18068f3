"""The log. Every function blocks, so the runtime calls them on threads."""
