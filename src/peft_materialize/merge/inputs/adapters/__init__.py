"""Reading an adapter, and matching it to a base."""
