"""Computing the bytes of a planned tensor."""
