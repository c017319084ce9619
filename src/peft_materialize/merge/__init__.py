"""Plans, tile arithmetic and the two engines."""
