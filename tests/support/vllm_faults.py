"""Runs in vLLM's workers, as a user's own worker extension. It lists the tensors they load, and fails on request.

$VLLM_FAULTS is a folder. Each file `<kind>-<rank>-<n>` in it makes that worker go wrong once:

    read     reading a tensor fails, in the middle of a fused layer
    memory   the device runs out of memory while vLLM builds a layer
    drop     vLLM builds a layer and then keeps the old one, without a word
"""

import os
from pathlib import Path

import torch
from vllm.model_executor.model_loader.reload import layerwise

from peft_materialize.serve.weights import Weights

FOLDER = Path(os.environ["VLLM_FAULTS"])
_named, _materialize, _copy = (
    Weights.named,
    layerwise.materialize_layer,
    layerwise._copy_and_restore_kernel_tensors,
)


def plan_faults(kind, count):
    for number in range(count):
        (FOLDER / f"{kind}-0-{number}").touch()


def is_due(kind, name):
    if "1.self_attn." not in name or not (fault := next(FOLDER.glob(f"{kind}-{torch.distributed.get_rank()}-*"), None)):
        return False
    fault.unlink()
    return True


def named(self, names):
    for name, tensor in _named(self, names):
        if name.endswith("v_proj.weight") and is_due("read", name):
            raise OSError(5, "Input/output error")
        with (FOLDER / f"loaded-{torch.distributed.get_rank()}").open("a") as log:
            print(name, file=log)
        yield name, tensor


def name_of(layer):
    return getattr(layer, "prefix", "") if "QKV" in type(layer).__name__ else ""


def materialize(layer, info):
    if is_due("memory", name_of(layer)):
        raise torch.OutOfMemoryError("out of memory")
    _materialize(layer, info)


def copy(layer, info):
    (layerwise._place_kernel_tensors if is_due("drop", name_of(layer)) else _copy)(layer, info)


Weights.named, layerwise.materialize_layer, layerwise._copy_and_restore_kernel_tensors = named, materialize, copy


class Extension:
    pass
