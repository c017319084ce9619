"""PEFT's merge of one module, in a model that holds nothing else."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from msgspec import structs
from transformers.pytorch_utils import Conv1D

from peft_materialize.common.errors import MaterializeError, library_errors
from peft_materialize.merge.compute.kernels.kernel import Kernel
from peft_materialize.merge.compute.plan import PlannedTensor
from peft_materialize.merge.inputs.adapters.binding import Binding
from peft_materialize.merge.inputs.adapters.config import AdapterConfig
from peft_materialize.merge.inputs.adapters.live import attach
from peft_materialize.merge.inputs.adapters.methods import initialisation

from .initial_factors import METHODS, residual
from .probe import UNMERGED, probe_layers


def _layer(kind: str, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.nn.Module:
    layer: Any
    with torch.device("meta"):
        if kind == "linear":
            layer = torch.nn.Linear(*weight.shape[::-1])
        elif kind == "conv1d":
            layer = Conv1D(*weight.shape[::-1])
        else:  # LN tuning only replaces a norm's parameters, so the kind of norm does not matter
            layer = torch.nn.Embedding(*weight.shape) if kind == "embedding" else torch.nn.LayerNorm(weight.shape)
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    if kind != "embedding":
        layer.bias = None if bias is None else torch.nn.Parameter(bias, requires_grad=False)
    return layer  # type: ignore[no-any-return]


def _with_base_moved(module: str, binding: Binding, values: dict[str, torch.Tensor]) -> Binding:
    """Moves the weight as PiSSA or OLoRA did, so that the adapter can then be attached as a plain LoRA."""
    config, name = binding.adapter.config, f"{module}.weight"
    lora, method = binding.loras.get(name), initialisation(config)
    if config.method != "LORA" or method not in METHODS or lora is None or lora.kind != "linear":
        return binding
    values[name] = residual(values[name], method, lora.rank, lora.scale)
    plain = AdapterConfig(config.values | {"init_lora_weights": True}, config.label)
    return dataclasses.replace(binding, adapter=dataclasses.replace(binding.adapter, config=plain))


def merge_alone(module: str, binding: Binding, before: Mapping[str, PlannedTensor]) -> dict[str, torch.Tensor]:
    """The module's parameters in fp32. `before` has those of each module that `binding` adapts."""
    values = {name: Kernel().load(structs.replace(tensor, dtype="F32")) for name, tensor in before.items()}
    binding = _with_base_moved(module, binding, values)
    model = torch.nn.Module()
    for name in (name.removesuffix(".weight") for name in values if name.endswith(".weight")):
        holder, (*path, leaf) = model, name.split(".")
        for part in path:
            holder = holder._modules.setdefault(part, torch.nn.Module())  # type: ignore[assignment]
        holder.add_module(
            leaf, _layer(binding.layout.modules[name], values[f"{name}.weight"], values.get(f"{name}.bias"))
        )
    del values
    live = attach(model, binding)
    with library_errors(f"PEFT cannot merge {binding.adapter.files.label}", UNMERGED):
        check = probe_layers(model, binding)
        live.merge_and_unload()
        check()
    state = model.get_submodule(module).state_dict(prefix=f"{module}.")
    if added := [name for name, tensor in state.items() if name not in before and tensor.any()]:
        raise MaterializeError(f"merging adds {added[0]}, which the base's model has no place for", UNMERGED)
    return {name: tensor for name, tensor in state.items() if name in before}
