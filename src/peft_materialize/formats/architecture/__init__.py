"""A model's structure, as transformers defines it. We keep no table of model families.

Start with `layout.py`, which defines the answer, and `lookup.py`, through which the rest of the code asks.

    introspect.py, own_forward.py   build the model on the meta device and examine it. They import torch
    configs.py                      read and edit a config.json
    quantizable.py, vllm_heads.py   what bitsandbytes and vLLM do with particular layers
    quiet.py                        call transformers and PEFT without their logs and progress bars
"""
