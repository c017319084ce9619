"""vLLM's `reload_weights`, with what it takes to end up exactly as after a fresh start."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ...errors import EnvironmentFailure, MaterializeError
from ...serving.weights import Origins, Weights, names_to_reload

_log = logging.getLogger("vllm.materialize")


def reload_all(worker: Any, tensors: Iterator[tuple[str, Any]] | None) -> None:
    """Given None, vLLM reads the weights that it started with."""
    with _repacking_experts(worker.get_model()):
        _reload(worker, tensors)


def _reload(worker: Any, tensors: Iterator[tuple[str, Any]] | None) -> None:
    if _has_unfinished_layer(worker.get_model()):
        raise EnvironmentFailure("vLLM still holds parts of a reload that failed")
    try:
        worker.reload_weights(weights_iterator=tensors)
    except BaseException:
        # vLLM keeps the parts of a fused layer that it has seen, and would join them with those of the next reload.
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.reload import finalize_layerwise_reload

        with set_current_vllm_config(worker.vllm_config):
            finalize_layerwise_reload(worker.get_model(), worker.vllm_config.model_config)
        raise


def reload_changes(worker: Any, weights: Weights, before: Origins) -> bool:
    """A layer that gets no tensor keeps its weights. False if that does not work for this model."""
    names = names_to_reload(weights.plan, before)

    def tensors() -> Iterator[tuple[str, Any]]:
        yield from weights.named(names)
        if _has_unfinished_layer(worker.get_model()):  # vLLM would fill the rest of it with whatever is in memory
            yield from weights.named(weights.plan.tensors.keys() - names)

    try:
        with _without_warnings_of_omitted_layers():
            reload_all(worker, tensors())
    except (MaterializeError, OSError, MemoryError):
        raise
    except Exception as error:
        _log.info("this model takes no part of its weights alone (%r), so all are reloaded", error)
        return False
    return True


def _has_unfinished_layer(model: Any) -> bool:
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

    return any(get_layerwise_info(layer).loaded_weights for layer in model.modules())


@contextmanager
def _without_warnings_of_omitted_layers() -> Iterator[None]:
    def keep(record: logging.LogRecord) -> bool:
        return not any(words in str(record.msg) for words in ("Failed to load weights", "were not loaded"))

    with ExitStack() as undo:
        for module in ("layerwise", "inplace"):
            logger = logging.getLogger(f"vllm.model_executor.model_loader.reload.{module}")
            logger.addFilter(keep)
            undo.callback(logger.removeFilter, keep)
        yield


@contextmanager
def _repacking_experts(model: Any) -> Iterator[None]:
    """On a CPU, vLLM packs the experts' weights only while their layer has no kernel yet, and a reload gives nonsense.

    A GPU's kernels are left alone: they are packed on each reload, and CUDA graphs point into them.
    """
    from vllm.platforms import current_platform

    layers = model.modules() if current_platform.is_cpu() else ()
    methods: list[Any] = [getattr(layer, "quant_method", None) for layer in layers]
    kernels = {method: kernel for method in methods if (kernel := getattr(method, "moe_kernel", None))}
    for method in kernels:
        method.moe_kernel = None
    try:
        yield
    finally:
        for method, kernel in kernels.items():
            method.moe_kernel = method.moe_kernel or kernel
