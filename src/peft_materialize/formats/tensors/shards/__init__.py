"""Sharded checkpoints, in which each rank of FSDP or DeepSpeed saved its own part of every tensor.

Each format has one module, whose `read_…` function returns whole tensors as sources. `blocks.py` joins the parts.
"""
