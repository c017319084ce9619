"""The checkpoints that FSDP's processes write, each its own part of every tensor."""
