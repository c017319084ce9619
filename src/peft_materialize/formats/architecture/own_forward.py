"""Layers that do more than their weight's plain product, such as an embedding that normalizes its rows.

PEFT adds a LoRA to such a layer's output, and merging adds it to the weight. Where those two differ, no merge is exact.
Only running the layer can tell, so a small copy of each kind is run with random weights.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch

_ROWS = 64  # in place of a vocabulary


def unmergeable_modules(model: Any) -> list[str]:
    verdicts: dict[type, bool] = {}
    for module in model.modules():
        kind = next((kind for kind in (torch.nn.Linear, torch.nn.Embedding) if isinstance(module, kind)), None)
        if kind and type(module).forward is not kind.forward and type(module) not in verdicts:
            try:
                verdicts[type(module)] = not _adds_up(_small_copy(module))
            except Exception:  # it takes other inputs or gives other outputs, and PEFT's LoRA cannot run on it either
                verdicts[type(module)] = False
    return [name for name, module in model.named_modules(remove_duplicate=False) if verdicts.get(type(module))]


def _random(shape: Sequence[int], seed: int) -> torch.Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def _small_copy(module: Any) -> Any:
    result, (rows, columns) = copy.deepcopy(module).eval(), module.weight.shape
    shrunk = {rows: min(rows, _ROWS)} if rows != columns else {}
    for part in result.modules():
        for table in (part._parameters, part._buffers):
            for name, tensor in table.items():
                if tensor is not None:
                    table[name] = 0.5 + _random([shrunk.get(size, size) for size in tensor.shape], 0)
    result.padding_idx = None
    return result


def _adds_up(layer: Any) -> bool:
    weight, change = layer.weight, _random(layer.weight.shape, 1)
    if isinstance(layer, torch.nn.Embedding):
        inputs = torch.arange(min(8, len(weight)), device="cpu")[None]
        added = change[inputs] * getattr(layer, "embed_scale", 1)  # the one scaling that PEFT follows
    else:
        inputs = _random((1, 8, weight.shape[1]), 2)
        added = inputs @ change.T
    live = layer(inputs) + added
    layer._parameters["weight"] = weight + change
    return bool((layer(inputs) - live).norm() <= 0.02 * added.norm())
