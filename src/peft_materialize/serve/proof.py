"""Showing that a reload landed: what was sent is in the tensors that the model computes with, and nothing else is."""

import re
from collections.abc import Collection, Iterator
from typing import Any

import torch

from peft_materialize.common.units import counted

from .data_flow import DataFlow

# What models call the copies that they make of their weights: `_merged_conv_weight`, `_fused_w13_fp8`, `_wp_fp32`.
_NAMED_LIKE_A_WEIGHT = re.compile(r"weight|bias|fused|packed|^_w[a-z0-9]{0,3}(_|$)|_(fp32|f32|fp16|bf16|fp8)$")


class Snapshot:
    """Where a model's parameters and buffers lie before a reload. Compiled graphs and kernels point at that memory."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._tables = [
            (module, dict(module._parameters), dict(module._buffers), set(module._non_persistent_buffers_set))
            for module in model.modules()
        ]
        self.addresses = {name: tensor.data_ptr() for name, tensor in _tensors_of(model) if tensor.numel()}
        self.on_meta = {name for name, tensor in _tensors_of(model) if tensor.is_meta}

    def put_back(self) -> None:
        """Give each module its old tensors again. A reload that fails midway leaves stand-ins where they were."""
        for module, parameters, buffers, non_persistent in self._tables:
            module._parameters.clear()
            module._parameters.update(parameters)
            module._buffers.clear()
            module._buffers.update(buffers)
            module._non_persistent_buffers_set = set(non_persistent)


class Proof:
    """Made before a reload, which then runs inside `flow`. Each `find_` method yields the faults of one kind."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self.before = Snapshot(model)
        self.flow = DataFlow()

    @property
    def arrived(self) -> set[str]:
        """The names of the sent tensors that are in the model now."""
        names: set[str] = set()
        for _, tensor in _tensors_of(self._model):
            names |= self.flow.contents(tensor).names
        # A CPU kernel may keep a packed copy of its own, and leave the parameter empty.
        if any(parameter.numel() == 0 for parameter in self._model.parameters()):
            names |= self.flow.given_to_kernels
        return names

    @property
    def written(self) -> set[str]:
        """The names of the model's parameters and buffers that a sent tensor went into."""
        return {name for name, tensor in _tensors_of(self._model) if self.flow.contents(tensor).names}

    def find_unwritten(self, required: Collection[str]) -> Iterator[str]:
        """Find those of the model's `required` tensors that no sent tensor went into."""
        for name in sorted(set(required) - self.written):
            yield f"{name} got nothing"

    def find_damage(self) -> Iterator[str]:
        """Find tensors of the model that have lost their memory, hold garbage or have moved."""
        for name, tensor in _tensors_of(self._model):
            if tensor.is_meta and name not in self.before.on_meta:
                yield f"{name} was left without memory"
            elif self.flow.contents(tensor).is_garbage and tensor.numel():
                yield f"{name} was filled from memory that nothing had written"
        addresses = {name: tensor.data_ptr() for name, tensor in _tensors_of(self._model)}
        for name, old_address in self.before.addresses.items():
            if addresses.get(name) != old_address:
                yield f"{name} has moved, while kernels may still point at its old place"

    def find_missing(self, required: Collection[str]) -> Iterator[str]:
        """Find those of the `required` sent tensors that are not in the model."""
        lost = sorted(set(required) - self.arrived)
        if lost:
            yield f"{counted(len(lost), 'tensor')} did not arrive, such as {lost[0]}"

    def find_skipped(self, unused: Collection[str]) -> Iterator[str]:
        """After a reload of every tensor, find out whether the `unused` ones were skipped by mistake.

        Ignoring a tensor is no fault in itself: it may be another worker's, or belong to a tower that is turned off.
        It is a fault if a parameter also went without, as when the names do not match.
        """
        if not unused:
            return
        for name, parameter in self._model.named_parameters():
            if parameter.numel() and not self.flow.contents(parameter).names:
                yield f"{min(unused)} was ignored, and {name} got nothing"
                return

    def find_stale_copies(self, changed: Collection[str]) -> Iterator[str]:
        """Find tensors that a layer once computed from weights that have now `changed`, and keeps beside them."""
        parameter_memory = {parameter.untyped_storage() for parameter in self._model.parameters()}
        for prefix, module in self._model.named_modules():
            for name, copy in _possible_weight_copies(module):
                if copy.untyped_storage() in parameter_memory or self.flow.contents(copy).names:
                    continue  # it is a view of a parameter, or this reload made it anew
                loaded_names = (self.flow.contents(parameter).names for parameter in module.parameters())
                if any(not names.isdisjoint(changed) for names in loaded_names):
                    yield f"{prefix}.{name} is a copy of the old weights"


def _tensors_of(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


def _possible_weight_copies(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the module's tensors that are no part of a checkpoint, and are named like weights."""
    unsaved_buffers = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
    attributes: dict[str, Any] = vars(module) | unsaved_buffers
    for name, value in attributes.items():
        items = value if isinstance(value, list | tuple) else [value]
        for item in items:
            if isinstance(item, torch.Tensor) and item.numel() > 1 and _NAMED_LIKE_A_WEIGHT.search(name):
                yield name, item
