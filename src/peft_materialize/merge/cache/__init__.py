"""The store of merges, keyed by content."""
