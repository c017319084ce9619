"""Holding a merge to the trainer's record, with no forward pass."""
