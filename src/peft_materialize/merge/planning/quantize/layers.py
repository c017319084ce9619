"""Layers as a quantized model's loaders see them: their names, and which of them must be stored alike."""

import re
from collections.abc import Iterable

from peft_materialize.formats.architecture.layout import Layout
from peft_materialize.merge.compute.plan import Plan

# Siblings that vLLM joins into one layer, from the `packed_modules_mapping` of its models. transformers cannot tell.
_FUSED = (
    ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa", "g_proj"),
    ("query", "key", "value"),
    ("key_proj", "value_proj"),
    ("q", "k", "v"),
    ("wq", "wk", "wv", "weights_proj"),
    ("wq_a", "wkv", "wgate"),
    ("wq_du", "wk_dv", "wv_dv", "wr_du"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj", "dense_h_to_4h"),
    ("w1", "w3"),
    ("fc1", "fc3"),
    ("c_fc_0", "c_fc_1"),
    ("input_mix_weight_down", "block_inject_weight"),
    ("input_linear", "output_linear"),  # Granite's experts
)
_EXPERTS = re.compile(r".*\.experts(?=\.)")


def module_of(tensor: str) -> str:
    """Return the name without its last part, such as "model.norm" for "model.norm.weight"."""
    return tensor.rpartition(".")[0]


def _fused_layers(tensor: str) -> set[str]:
    """Return an id for each layer of vLLM's that the tensor may be part of. A block's experts are all one layer."""
    experts = _EXPERTS.match(tensor)
    if experts:
        return {experts[0]}
    parent, _, leaf = module_of(tensor).rpartition(".")
    return {f"{parent}.{'+'.join(group)}" for group in _FUSED if leaf in group} or {tensor}


def with_fused_siblings(tensors: Iterable[str], among: Iterable[str]) -> set[str]:
    """Return the names in `among` that are in `tensors`, or that vLLM fuses with one of those."""
    layers = {layer for tensor in tensors for layer in _fused_layers(tensor)}
    return {tensor for tensor in among if _fused_layers(tensor) & layers}


def layer_names(tensors: Iterable[str], layout: Layout) -> list[str]:
    """Return every name of these tensors' layers. vLLM uses the names on disk, and transformers those in memory."""
    names = set()
    for tensor in tensors:
        names.add(module_of(tensor))
        experts = _EXPERTS.match(tensor)
        if experts:
            names.add(experts[0])
        if tensor in layout.placements:
            names.add(module_of(layout.placements[tensor].parameter))
    return sorted(names)


def float_layer_names(plan: Plan, quantized: set[str], layout: Layout) -> list[str]:
    """Return the float layers that a loader might expect to be quantized. That includes the head, even if tied."""
    matrices = [name for name, tensor in plan.tensors.items() if len(tensor.shape) > 1 and name not in quantized]
    layers = [name for name in matrices if name.endswith(".weight") or _is_stack_of_weights(name, plan)]
    names = {name for name in layer_names(layers, layout) if layout.modules.get(name) not in ("embedding", "conv")}
    return sorted(names | {layout.output_embedding or "lm_head"})


def _is_stack_of_weights(name: str, plan: Plan) -> bool:
    return len(plan.tensors[name].shape) == 3 and bool(_EXPERTS.match(name))
