"""Checking an output: its hashes, and its logits."""
