"""`blend`: two models, interpolated."""
