"""Where vLLM's layer-by-layer reload needs help. It replaces each layer's tensors by stand-ins on the meta device,
collects what is loaded into those, and once a layer is complete, builds it and copies it into the old tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from peft_materialize.serve.data_flow import DataFlow


def abandon_reload(model: Any) -> None:
    """vLLM keeps the parts of a fused layer that it has seen, and would join them with those of the next reload."""
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

    for layer in model.modules():
        get_layerwise_info(layer).reset()


@contextmanager
def catching_direct_copies(model: Any, flow: DataFlow) -> Iterator[None]:
    """vLLM collects only what passes a parameter's `weight_loader`. Some models, such as gpt-oss, call `copy_` on the
    stand-in itself, which drops the data. Such a copy goes into the layer as vLLM would build it."""
    from vllm.model_executor.model_loader.reload import layerwise, meta

    stand_ins = {
        tensor.untyped_storage(): (layer, name)
        for layer in model.modules()
        for tensors in layerwise.get_layerwise_info(layer).restore_metadata
        for name, tensor in tensors.items()
    }

    def redirect(target: torch.Tensor, source: torch.Tensor) -> bool:
        if not (found := stand_ins.get(target.untyped_storage())):
            return False
        layer, name = found
        info = layerwise.get_layerwise_info(layer)
        is_collected = info.loaded_weights and info.loaded_weights[-1][0] == name
        if is_collected or not info.can_load() or layerwise.is_deferred_attention_layer(layer):
            return False
        meta.materialize_layer(layer, info)
        getattr(layer, name).data.as_strided(target.shape, target.stride(), target.storage_offset()).copy_(source)
        info.load_numel += target.numel()
        if info.load_numel >= info.load_numel_total:
            layerwise._layerwise_process(layer, info)
        return True

    usual, flow.redirect = flow.redirect, redirect
    try:
        yield
    finally:
        flow.redirect = usual


@contextmanager
def repacking_experts(model: Any) -> Iterator[None]:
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
