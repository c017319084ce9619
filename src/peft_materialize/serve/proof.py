"""Showing that a reload landed: what was sent is in the tensors that the model computes with, and nothing else is."""

import re
from collections.abc import Collection, Iterator
from typing import Any

import torch

from peft_materialize.common.units import counted

from .data_flow import DataFlow

# What models call the copies that they make of their weights, such as `_merged_conv_weight` and `_fused_w13_fp8`.
_NAMED_LIKE_A_WEIGHT = re.compile(r"weight|bias|fused|packed")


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
        """A reload that fails midway leaves stand-ins where these were."""
        for module, parameters, buffers, non_persistent in self._tables:
            for table, before in ((module._parameters, parameters), (module._buffers, buffers)):
                table.clear()
                table.update(before)  # type: ignore[arg-type]
            module._non_persistent_buffers_set = set(non_persistent)


class Proof:
    """Made before a reload, which then runs inside `flow`. Each `find_` method says why it did not land, or nothing."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self.before, self.flow = model, Snapshot(model), DataFlow()

    @property
    def arrived(self) -> set[str]:
        """The sent tensors that are in the model now."""
        names = set[str]().union(*(self.flow.contents(tensor).names for _, tensor in _tensors_of(self._model)))
        # A CPU kernel may keep a packed copy of its own, and leave the parameter empty.
        is_emptied = any(parameter.numel() == 0 for parameter in self._model.parameters())
        return names | self.flow.given_to_kernels if is_emptied else names

    @property
    def written(self) -> set[str]:
        """The model's parameters and buffers that something sent went into."""
        return {name for name, tensor in _tensors_of(self._model) if self.flow.contents(tensor).names}

    def find_unwritten(self, required: Collection[str]) -> Iterator[str]:
        for name in sorted(set(required) - self.written):
            yield f"{name} got nothing"

    def find_damage(self) -> Iterator[str]:
        for name, tensor in _tensors_of(self._model):
            if tensor.is_meta and name not in self.before.on_meta:
                yield f"{name} was left without memory"
            elif self.flow.contents(tensor).is_garbage and tensor.numel():
                yield f"{name} was filled from memory that nothing had written"
        now = {name: tensor.data_ptr() for name, tensor in _tensors_of(self._model)}
        for name, address in self.before.addresses.items():
            if now.get(name) != address:
                yield f"{name} has moved, while kernels may still point at its old place"

    def find_missing(self, required: Collection[str]) -> Iterator[str]:
        if lost := sorted(set(required) - self.arrived):
            yield f"{counted(len(lost), 'tensor')} did not arrive, such as {lost[0]}"

    def find_skipped(self, unused: Collection[str]) -> Iterator[str]:
        """After a reload of every tensor. Ignoring one is no fault in itself: it may be another worker's, or belong to
        a tower that is turned off. It is one if a parameter also went without, as when the names do not match."""
        parameters = self._model.named_parameters()
        idle = (name for name, one in parameters if one.numel() and not self.flow.contents(one).names)
        if unused and (parameter := next(idle, None)):
            yield f"{min(unused)} was ignored, and {parameter} got nothing"

    def find_stale_copies(self, changed: Collection[str]) -> Iterator[str]:
        """Tensors that a layer computed from its weights once, and keeps beside them."""
        own = {one.untyped_storage() for one in self._model.parameters()}
        for prefix, module in self._model.named_modules():
            for name, copy in _extra_tensors(module):
                if copy.untyped_storage() in own or self.flow.contents(copy).names:
                    continue  # a view of a parameter, or made anew by this reload
                if any(not self.flow.contents(one).names.isdisjoint(changed) for one in module.parameters()):
                    yield f"{prefix}.{name} is a copy of the old weights"


def _tensors_of(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


def _extra_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    unsaved = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
    values: dict[str, Any] = vars(module) | unsaved
    for name, value in values.items():
        for one in value if isinstance(value, list | tuple) else [value]:
            if isinstance(one, torch.Tensor) and one.numel() > 1 and _NAMED_LIKE_A_WEIGHT.search(name):
                yield name, one
