"""Running one evaluation on one model."""
