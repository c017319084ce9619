"""Tensors that are read on demand, and the files that hold them."""
