"""Running a sharded model so that a failure in one process leaves no other waiting.

Before each gathering of weights, the processes vote on whether all are well. One that has failed casts a single vote
against, which the others meet at their next vote, so that all stop at the same place.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp._runtime_utils import _reshard
from torch.distributed.tensor import DTensor


class AnotherProcessFailed(Exception):
    """Its own log has the cause."""


def _gathers_weights(module: Any) -> bool:
    has_zero3_weights = any(hasattr(parameter, "ds_id") for parameter in module.parameters(recurse=False))
    return isinstance(module, FSDPModule | FullyShardedDataParallel) or has_zero3_weights


def is_sharded(model: Any) -> bool:
    return any(map(_gathers_weights, model.modules())) or any(isinstance(one, DTensor) for one in model.parameters())


@contextmanager
def in_step(model: Any, device: torch.device) -> Iterator[Callable[[], None]]:
    """Yields the vote, to call before gathering a weight. A forward pass votes by itself."""
    if not is_sharded(model):
        yield lambda: None
        return

    def all_are_well(is_well: bool) -> bool:
        failures = torch.tensor([not is_well], dtype=torch.int32, device=device)
        torch.distributed.all_reduce(failures)
        return not failures.item()

    def keep_step(*_: object) -> None:
        if not all_are_well(True):
            raise AnotherProcessFailed("see its log")

    gathering = filter(_gathers_weights, model.modules())
    hooks = [module.register_forward_pre_hook(keep_step, prepend=True) for module in gathering]
    try:
        yield keep_step
        keep_step()
    except Exception as error:
        if not isinstance(error, AnotherProcessFailed):
            all_are_well(False)
        _release_gathered_weights(model)
        raise
    finally:
        for hook in hooks:
            hook.remove()


def _release_gathered_weights(model: Any) -> None:
    """A process that still held a layer's weights would skip the next gathering, and the others would wait for it."""
    if root := next((module for module in model.modules() if isinstance(module, FSDPModule)), None):
        root.reset_iter_state()
    for unit in FullyShardedDataParallel.fsdp_modules(model):
        if unit._handle:
            _reshard(unit, unit._handle, free_unsharded_flat_param=True)
    for parameter in model.parameters():
        if hasattr(parameter, "ds_id") and parameter.ds_status.name == "AVAILABLE":
            parameter.ds_active_sub_modules.clear()
            parameter.partition()
