"""The thresholds that decide how a tensor is rounded, and whether a merge has lost its change."""

# `--rounding auto` rounds a tensor to nearest if that keeps this share of its change.
SURVIVES_FROM = 0.9
# A merge that keeps less than this share has lost its change.
LOST_BELOW = 0.8
# The size of fp32's own rounding errors, relative to the weights. An untrained DoRA changes them by up to this much.
FP32_NOISE = 3e-7
