"""What a merge will write, as plain data."""
