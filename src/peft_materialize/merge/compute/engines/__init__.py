"""The ways to compute a merged tensor: by tiles, by module, or on the whole model."""
