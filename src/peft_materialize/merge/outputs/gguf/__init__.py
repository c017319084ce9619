"""Exporting a model folder for llama.cpp."""
