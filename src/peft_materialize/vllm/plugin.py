"""The entry point that each process of vLLM calls, whether or not it wants us. It must stay cheap, and never fail."""

import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from peft_materialize.serve.vllm import NAME

_LOADERS = "vllm.model_executor.model_loader"


def register() -> None:
    """Add our load format, once vLLM imports its loaders.

    Importing them takes half a second, and only vLLM's workers need them.
    """
    if _LOADERS in sys.modules:
        _add_load_format()
    elif _AfterImport not in sys.meta_path:  # type: ignore[comparison-overlap]
        sys.meta_path.insert(0, _AfterImport)


def _add_load_format() -> None:
    with suppress(ImportError):  # a vLLM without the hook, which then says that it lacks the format
        from vllm.model_executor.model_loader import register_model_loader

        from peft_materialize.serve.vllm.workers.loader import MaterializeLoader

        register_model_loader(NAME)(MaterializeLoader)


class _AfterImport:
    """An import finder that adds the load format as soon as vLLM's loaders have been imported."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _LOADERS:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:
            return None
        run = spec.loader.exec_module

        def run_and_register(module: ModuleType) -> None:
            run(module)
            _add_load_format()

        spec.loader.exec_module = run_and_register  # type: ignore[method-assign]
        return spec
