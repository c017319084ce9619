"""A training run's checkpoints: finding, watching and securing them."""
