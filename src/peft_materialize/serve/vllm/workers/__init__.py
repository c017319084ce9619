"""Runs in each of vLLM's workers, which hold the weights."""
