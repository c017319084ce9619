"""Tensors that are read on demand, and the files that hold them.

sources.py, derived.py   `Source`, a tensor whose values are read only when they are needed, and views of one
dtypes.py                the dtypes of safetensors, by their codes such as "BF16"
files.py, pickles.py     the tensors in one safetensors file or one `torch.save`
shards/                  the tensors of a checkpoint that several ranks wrote
"""
