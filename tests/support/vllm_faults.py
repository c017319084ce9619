"""Runs in vLLM's workers, as a user's own worker extension. It lists the tensors they load, and fails on request.

$VLLM_FAULTS is a folder. Each file `fail-<rank>-<n>` in it makes that worker fail once, in the middle of a fused layer.
"""

import os
from pathlib import Path

import torch

from peft_materialize.serving.weights import Weights

FOLDER = Path(os.environ["VLLM_FAULTS"])
_compute = Weights._compute


def plan_faults(count):
    for number in range(count):
        (FOLDER / f"fail-0-{number}").touch()


def compute(self, name):
    rank = torch.distributed.get_rank()
    if name.endswith("1.self_attn.v_proj.weight") and (fault := next(FOLDER.glob(f"fail-{rank}-*"), None)):
        fault.unlink()
        raise OSError(5, "Input/output error")
    with (FOLDER / f"loaded-{rank}").open("a") as log:
        print(name, file=log)
    return _compute(self, name)


Weights._compute = compute


class Extension:
    pass
