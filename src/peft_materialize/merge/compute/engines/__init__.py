"""The engines, which work out how an adapter changes each of the base's tensors.

output_model.py          the set of output tensors, which every engine starts from
stream_engine.py         the LoRA family, as edits that the kernels apply a tile at a time
by_module.py             other PEFT methods, which PEFT merges one module at a time (in `lone_module.py`)
transformers_engine.py   all other cases, which PEFT merges on the whole model in memory
probe.py                 checks each of PEFT's merges against the live layer
initial_factors.py       remembers the slow initialization of PiSSA and OLoRA
"""
