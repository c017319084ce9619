"""Running the user's command on merged checkpoints."""
