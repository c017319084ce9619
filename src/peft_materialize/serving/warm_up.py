"""Doing at a server's start what its first swap would otherwise wait for."""

import importlib
from pathlib import Path

import torch

from ..architecture.lookup import declared_layout
from ..checkpoints.base import open_base
from ..sources.location import LocalFolder
from .data_flow import DataFlow

# What a merge imports on first use, since most commands need only some of it.
_LAZY = (
    "architecture.introspect",
    "kernels.auto_rounding",
    "kernels.plain_lora",
    "kernels.tiles",
    "operations.quantize.step",
)


def warm_up() -> None:
    for name in _LAZY:
        importlib.import_module(f"..{name}", __package__)
    with DataFlow():  # torch loads its rules for the meta device when they are first needed
        torch.empty(2, device="meta").narrow(0, 0, 1).copy_(torch.ones(1))


def learn_layout(folder: Path) -> None:
    """Of the base there. Asking transformers for it takes a second, and the answer is remembered."""
    base = open_base(LocalFolder(folder))
    declared_layout(base.config, None, base.tensors, None)
