"""Runs in our own process, which starts vLLM and never imports it."""
