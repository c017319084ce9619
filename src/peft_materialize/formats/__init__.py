"""How models are stored. Nothing here knows about adapters or merging.

Start with `tensors/sources.py`, which defines a tensor that is read on demand.

    tensors/        safetensors files, pickles, and the shards of FSDP and DeepSpeed
    quantization/   which floats the bytes of each quantized format stand for
    architecture/   all that we ask transformers: parameter names, tied weights and required tensors
"""
