"""Evaluating a run's checkpoints."""
