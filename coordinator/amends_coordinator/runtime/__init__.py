"""The one driver of the core: it saves, then sends, on a single event loop."""
