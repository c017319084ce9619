"""Merging inside vLLM: a load format, routes for its server, and `swap`. No weights are written."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .frontend.in_process import swap
    from .workers.extension import WorkerExtension

__all__ = ["WORKER_EXTENSION", "WorkerExtension", "swap"]

WORKER_EXTENSION = "peft_materialize.vllm.WorkerExtension"
_MODULES = {"WorkerExtension": ".workers.extension", "swap": ".frontend.in_process"}


def __getattr__(name: str) -> Any:
    """Imported on first use, since every vLLM beside us imports this package for its plugin."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)
