"""Shards, the manifest, Hub uploads and GGUF."""
