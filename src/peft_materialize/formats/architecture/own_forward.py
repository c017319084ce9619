"""Finds the layers that do more than multiply by their weight, such as an embedding that normalizes its rows.

PEFT adds a LoRA to such a layer's output, and merging adds it to the weight. Where those two differ, no merge is exact.
Only running the layer can tell, so a small copy of each kind is run with random weights.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch

_MOST_ROWS = 64  # of the small copy, whose original may have a row for each token


def unmergeable_modules(model: Any) -> list[str]:
    """Return the names of the linear layers and embeddings into which a LoRA cannot be merged exactly."""
    is_unmergeable: dict[type, bool] = {}
    for module in model.modules():
        if type(module) not in is_unmergeable and _overrides_forward(module):
            try:
                is_unmergeable[type(module)] = not _merge_matches_lora(_small_copy(module))
            except Exception:  # it takes other inputs or gives other outputs, and PEFT's LoRA cannot run on it either
                is_unmergeable[type(module)] = False
    return [name for name, module in model.named_modules(remove_duplicate=False) if is_unmergeable.get(type(module))]


def _overrides_forward(module: Any) -> bool:
    for plain_class in (torch.nn.Linear, torch.nn.Embedding):
        if isinstance(module, plain_class):
            return type(module).forward is not plain_class.forward
    return False


def _random(shape: Sequence[int], seed: int) -> torch.Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def _small_copy(module: Any) -> Any:
    """Copy a layer from the meta device to the CPU, with few rows and random values."""
    result = copy.deepcopy(module).eval()
    rows, columns = module.weight.shape
    shrunk = {rows: min(rows, _MOST_ROWS)} if rows != columns else {}
    for part in result.modules():
        for table in (part._parameters, part._buffers):
            for name, tensor in table.items():
                if tensor is not None:
                    table[name] = 0.5 + _random([shrunk.get(size, size) for size in tensor.shape], 0)
    result.padding_idx = None
    return result


def _merge_matches_lora(layer: Any) -> bool:
    """Return whether adding a change to the weight gives the same output as adding it the way PEFT's LoRA does."""
    weight = layer.weight
    change = _random(weight.shape, 1)
    if isinstance(layer, torch.nn.Embedding):
        inputs = torch.arange(min(8, len(weight)), device="cpu")[None]
        added = change[inputs] * getattr(layer, "embed_scale", 1)  # the one scaling that PEFT follows
    else:
        inputs = _random((1, 8, weight.shape[1]), 2)
        added = inputs @ change.T
    live = layer(inputs) + added
    layer._parameters["weight"] = weight + change
    return bool((layer(inputs) - live).norm() <= 0.02 * added.norm())
