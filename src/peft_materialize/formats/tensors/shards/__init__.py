"""The checkpoints that the processes of FSDP or DeepSpeed write, each its own part of every tensor."""
