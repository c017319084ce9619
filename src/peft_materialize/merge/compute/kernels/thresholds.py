"""The shares of a change that decide how a tensor is rounded, and whether a merge has lost it."""

SURVIVES_FROM = 0.9  # a tensor that keeps this much is rounded to nearest
LOST_BELOW = 0.8
FP32_NOISE = 3e-7  # relative to the weights. An untrained DoRA changes them by this much
