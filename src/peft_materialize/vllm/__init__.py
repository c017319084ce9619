"""Merging inside vLLM: a load format, routes for its server, and `swap`. No weights are written."""

import importlib
from typing import TYPE_CHECKING, Any

from peft_materialize.serve.vllm import WORKER_EXTENSION

if TYPE_CHECKING:
    from peft_materialize.serve.vllm.frontend.in_process import swap
    from peft_materialize.serve.vllm.workers.extension import WorkerExtension

__all__ = ["WORKER_EXTENSION", "WorkerExtension", "swap"]

_MODULES = {
    "WorkerExtension": "peft_materialize.serve.vllm.workers.extension",
    "swap": "peft_materialize.serve.vllm.frontend.in_process",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, since every vLLM beside us imports this package for its plugin."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
