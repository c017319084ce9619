"""Where vLLM's layer-by-layer reload needs help.

That reload replaces each layer's tensors by stand-ins on the meta device, and collects what is loaded into those. Once
a layer is complete, it builds the layer and copies it into the old tensors.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from peft_materialize.serve.data_flow import DataFlow


def abandon_reload(model: Any) -> None:
    """Make vLLM forget the parts of fused layers that it has collected. It would join them with the next reload's."""
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

    for layer in model.modules():
        get_layerwise_info(layer).reset()


@contextmanager
def catching_direct_copies(model: Any, flow: DataFlow) -> Iterator[None]:
    """During the block, send each direct copy into a stand-in to the layer that vLLM builds.

    vLLM collects only what passes a parameter's `weight_loader`. Some models, such as gpt-oss, call `copy_` on the
    stand-in itself, which drops the data.
    """
    from vllm.model_executor.model_loader.reload import layerwise, meta

    stand_ins = {
        tensor.untyped_storage(): (layer, name)
        for layer in model.modules()
        for tensors in layerwise.get_layerwise_info(layer).restore_metadata
        for name, tensor in tensors.items()
    }

    def redirect(target: torch.Tensor, source: torch.Tensor) -> bool:
        if target.untyped_storage() not in stand_ins:
            return False
        layer, name = stand_ins[target.untyped_storage()]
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

    usual = flow.redirect
    flow.redirect = redirect
    try:
        yield
    finally:
        flow.redirect = usual


@contextmanager
def repacking_experts(model: Any) -> Iterator[None]:
    """During the block, take the experts' CPU kernels away, so that vLLM packs the new weights for them.

    On a CPU it packs them only while their layer has no kernel yet, and a reload would give nonsense. A GPU's kernels
    are left alone: they are packed on each reload, and CUDA graphs point into them.
    """
    from vllm.platforms import current_platform

    layers = model.modules() if current_platform.is_cpu() else ()
    methods: list[Any] = [getattr(layer, "quant_method", None) for layer in layers]
    kernels = {method: method.moe_kernel for method in methods if getattr(method, "moe_kernel", None)}
    for method in kernels:
        method.moe_kernel = None
    try:
        yield
    finally:
        for method, kernel in kernels.items():
            method.moe_kernel = method.moe_kernel or kernel
