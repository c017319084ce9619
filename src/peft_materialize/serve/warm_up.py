"""Doing at a server's start what its first swap would otherwise wait for."""

import importlib
from pathlib import Path

import torch

from peft_materialize.common.locations.location import LocalFolder
from peft_materialize.formats.architecture.lookup import declared_layout
from peft_materialize.formats.tensors.sources import InMemory
from peft_materialize.merge.compute.edits import LowRank
from peft_materialize.merge.compute.kernels.kernel import Kernel
from peft_materialize.merge.compute.plan import Change, PlannedTensor
from peft_materialize.merge.inputs.base import open_base

from .data_flow import DataFlow
from .weights import torch_defaults

# What a merge imports on first use, since most commands need only some of it.
_LAZY = ("formats.architecture.introspect", "merge.compute.kernels.tiles", "merge.planning.quantize.step")
_SIDE = 2048  # of a matrix that is large enough that some of its tiles are measured, and others not
_RANK = 8


def _compile_kernels() -> None:
    """Have the kernels compiled, by running a merge like the usual ones."""
    lora = LowRank(InMemory(torch.ones(_RANK, _SIDE)), InMemory(torch.ones(_SIDE, _RANK)), 1.0)
    for dtype in (torch.bfloat16, torch.float16):
        weights = InMemory(torch.zeros(_SIDE, _SIDE, dtype=dtype))
        Kernel(rounding="auto").load(PlannedTensor("", weights, weights.dtype, (Change((lora,)),)))


def warm_up() -> None:
    """Import and compile what a merge and its proof need."""
    for name in _LAZY:
        importlib.import_module(f"peft_materialize.{name}")
    with torch_defaults():
        _compile_kernels()
    with DataFlow():  # torch loads its rules for the meta device when they are first needed
        torch.empty(2, device="meta").narrow(0, 0, 1).copy_(torch.ones(1))


def learn_layout(folder: Path) -> None:
    """Ask transformers for the layout of the base in `folder`. That takes a second, and the answer is remembered."""
    base = open_base(LocalFolder(folder))
    declared_layout(base.config, None, base.tensors, None)
