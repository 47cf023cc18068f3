"""The coordinator: it runs plans against participants and keeps their log."""
