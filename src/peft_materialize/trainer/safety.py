"""Whether one rank may run the model by itself, while the others go on training.

A forward pass that talks to other ranks would abort the run, or leave it hanging. So with several ranks, the model runs
only if all of it is of a kind that is known not to. Anything that still tries is stopped before it sends.
"""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .live_model import LiveModel
from .ranks import world_size
from .shards import is_sharded

# The hooks and attention functions of these packages compute on one rank.
_KNOWN_PACKAGES = ("transformers.", "peft.", "accelerate.hooks", "trl.", "deepspeed.runtime.engine")
_COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "symm_mem")


def why_unsafe_to_run(model: LiveModel, args: Any) -> str | None:
    """Return the reason why the rank that saves must not run the model, or None if it may."""
    if is_sharded(model.outer):
        return "its weights are sharded"
    if world_size() == 1:
        return None
    parallelism = getattr(args, "parallelism_config", None)
    if any(getattr(parallelism, size, None) not in (None, 1) for size in ("cp_size", "sp_size", "tp_size")):
        return "it runs with sequence or tensor parallelism"
    for function in _pluggable_functions(model):
        package = _module_of(function)
        if not package.startswith(_KNOWN_PACKAGES):
            return f"{package} takes part in its forward pass, and may talk to other ranks"
    return None


def forbidding_collectives() -> AbstractContextManager[Any]:
    """Return a context in which an operation that needs other ranks raises, before it has sent anything."""
    return _NoCollectives() if world_size() > 1 else nullcontext()


class _NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace in _COLLECTIVE_NAMESPACES:
            raise RuntimeError(f"the forward pass talks to other ranks ({func})")
        return func(*args, **(kwargs or {}))


def _pluggable_functions(model: LiveModel) -> list[Any]:
    """Return the hooks and attention functions, which are where trainers plug sequence parallelism in."""
    functions = []
    for module in model.outer.modules():
        functions += [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        attention = getattr(getattr(module, "config", None), "_attn_implementation", None)
        if attention in ALL_ATTENTION_FUNCTIONS:
            functions.append(ALL_ATTENTION_FUNCTIONS[attention])
    return functions


def _module_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__module__", None))
