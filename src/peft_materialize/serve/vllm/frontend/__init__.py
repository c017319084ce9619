"""Runs where vLLM takes requests: in its API server, or in the script that holds an `LLM`."""
