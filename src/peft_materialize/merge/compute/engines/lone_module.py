"""Runs PEFT's merge on a model that holds a single module. It imports torch, which `by_module.py` puts off."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from msgspec import structs
from transformers.pytorch_utils import Conv1D

from peft_materialize.common.errors import MaterializeError
from peft_materialize.merge.compute.kernels.kernel import Kernel
from peft_materialize.merge.compute.plan import PlannedTensor
from peft_materialize.merge.inputs.adapters.binding import Binding
from peft_materialize.merge.inputs.adapters.config import AdapterConfig
from peft_materialize.merge.inputs.adapters.live import attach
from peft_materialize.merge.inputs.adapters.methods import UNMERGED_HINT, initialisation

from .initial_factors import METHODS, residual
from .probe import merge_and_check


def _layer(kind: str, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.nn.Module:
    layer: Any
    with torch.device("meta"):
        if kind == "linear":
            layer = torch.nn.Linear(*weight.shape[::-1])
        elif kind == "conv1d":
            layer = Conv1D(*weight.shape[::-1])
        elif kind == "embedding":
            layer = torch.nn.Embedding(*weight.shape)
        else:  # LN tuning only replaces a norm's parameters, so the kind of norm does not matter
            layer = torch.nn.LayerNorm(weight.shape)
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    if kind != "embedding":
        layer.bias = None if bias is None else torch.nn.Parameter(bias, requires_grad=False)
    return layer  # type: ignore[no-any-return]


def _with_base_moved(module: str, binding: Binding, values: dict[str, torch.Tensor]) -> Binding:
    """Change the weight in `values` as PiSSA or OLoRA did, and return the binding as that of a plain LoRA.

    For any other adapter, nothing changes.
    """
    config = binding.adapter.config
    name = f"{module}.weight"
    lora = binding.loras.get(name)
    method = initialisation(config)
    if config.method != "LORA" or method not in METHODS or lora is None or lora.kind != "linear":
        return binding
    values[name] = residual(values[name], method, lora.rank, lora.scale)
    plain = AdapterConfig(config.values | {"init_lora_weights": True}, config.label)
    return dataclasses.replace(binding, adapter=dataclasses.replace(binding.adapter, config=plain))


def _model_of(values: dict[str, torch.Tensor], kinds: Mapping[str, str]) -> torch.nn.Module:
    """Build a model that has only the layers with these parameters, under their full names."""
    model = torch.nn.Module()
    for name in [name.removesuffix(".weight") for name in values if name.endswith(".weight")]:
        *path, leaf = name.split(".")
        parent = model
        for part in path:
            parent = parent._modules.setdefault(part, torch.nn.Module())  # type: ignore[assignment]
        parent.add_module(leaf, _layer(kinds[name], values[f"{name}.weight"], values.get(f"{name}.bias")))
    return model


def merge_alone(module: str, binding: Binding, before: Mapping[str, PlannedTensor]) -> dict[str, torch.Tensor]:
    """Return a module's merged parameters in fp32. `before` has the parameters of each module in `binding`."""
    values = {name: Kernel().load(structs.replace(tensor, dtype="F32")) for name, tensor in before.items()}
    binding = _with_base_moved(module, binding, values)
    model = _model_of(values, binding.layout.modules)
    del values  # so that PEFT frees each weight that it replaces
    merge_and_check(attach(model, binding), model, binding)
    state = model.get_submodule(module).state_dict(prefix=f"{module}.")
    for name, tensor in state.items():
        if name not in before and tensor.any():
            raise MaterializeError(f"merging adds {name}, which the base's model has no place for", UNMERGED_HINT)
    return {name: tensor for name, tensor in state.items() if name in before}
