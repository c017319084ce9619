# PEFT's own merge_and_unload, on the GPUs if there are any. Add "0: 20GB" and so on to let it use them.
engine: transformers
device-map: auto
max-memory:
  cpu: 64GB
