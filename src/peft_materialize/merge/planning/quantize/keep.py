"""`--quantize keep`, which copies the base's unchanged layers as they are, and writes the changed ones as floats."""

import dataclasses

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.text import json_bytes
from peft_materialize.common.findings import finding
from peft_materialize.formats.architecture.layout import Layout
from peft_materialize.formats.quantization import modelopt
from peft_materialize.formats.quantization.dequantized import Dequantized
from peft_materialize.formats.quantization.formats import FORMATS
from peft_materialize.formats.quantization.interface import FloatLayers, Settings
from peft_materialize.formats.quantization.settings import method_of
from peft_materialize.merge.compute.plan import Plan, PlannedTensor
from peft_materialize.merge.inputs.base import Base

from .layers import float_layer_names, layer_names, module_of, with_fused_siblings


def keep(plan: Plan, base: Base, layout: Layout) -> tuple[Plan, Settings | None]:
    """Return the partly quantized plan and its `quantization_config`, which is None if no layer can stay quantized."""
    # The names of the stored parts, such as codes and scales, of each quantized weight.
    quantized = {name: source.stored_as for name, source in base.tensors.items() if isinstance(source, Dequantized)}
    if not base.quantization or not quantized:
        raise MaterializeError(
            f"--quantize keep needs a base that is stored quantized, and {base.label} is stored as floats",
            "drop the flag, or use --quantize fp8",
        )
    method = str(method_of(base.quantization))
    with_float_layers = FORMATS[method].with_float_layers
    if not with_float_layers:
        raise MaterializeError(
            f"--quantize keep does not apply to {base.label}, which is quantized with {method}",
            "use --quantize fp8, or drop the flag to write floats",
        )
    changed = _changed(plan, base, layout)
    floated = with_fused_siblings(changed & quantized.keys(), quantized)
    kept = quantized.keys() - floated
    # A new head, or one that was untied, is floats that the base's settings do not know of.
    added = {name for name in plan.tensors.keys() - base.tensors.keys() if len(plan.tensors[name].shape) > 1}
    floats = FloatLayers(layer_names(floated | added, layout), float_layer_names(plan, set(quantized), layout))
    settings = with_float_layers(base.quantization, floats)
    if settings is None and not floated:
        settings = base.quantization
    if settings is None or not kept:
        if kept:
            why = f"vLLM cannot load {method} with these layers as floats and others not"
        else:
            why = "every one of them changes"
        message = f"--quantize keep kept no quantized layer, as {why}: the output is floats. Try --quantize fp8"
        return dataclasses.replace(plan, findings=(*plan.findings, finding("left-as-floats", message))), None

    def copy(name: str) -> PlannedTensor:
        return PlannedTensor(name, base.stored_tensors[name], base.stored_tensors[name].dtype)

    tensors: dict[str, PlannedTensor] = {}
    for name, tensor in plan.tensors.items():
        if name in kept:
            tensors |= {part: copy(part) for part in quantized[name]}
        else:
            tensors[name] = tensor
    tensors |= {name: copy(name) for name in _run_time_scales(base, quantized, floated)}
    files = dict(plan.side_files)
    if method == "modelopt" and modelopt.SIDE_FILE in base.side_files:  # NVIDIA's own servers read it
        side_settings = base.side_files[modelopt.SIDE_FILE].read_object()
        files[modelopt.SIDE_FILE] = json_bytes(modelopt.with_float_layers(side_settings, floats))
    return dataclasses.replace(plan, tensors=tensors, side_files=files, as_floats=plan), settings


def _changed(plan: Plan, base: Base, layout: Layout) -> set[str]:
    """Return the base's tensors that the output lacks, or holds with other values."""
    changed = set(plan.changed)
    for name, source in base.tensors.items():
        if name not in plan.tensors or plan.tensors[name].changes or plan.tensors[name].source is not source:
            changed.add(name)
    rearranged = {
        name for name, placement in layout.placements.items() if placement.parameter in layout.rearranged_on_load
    }
    if changed & rearranged:  # the transformers engine writes all of those back together
        changed |= rearranged
    return changed


def _run_time_scales(base: Base, quantized: dict[str, tuple[str, ...]], floated: set[str]) -> list[str]:
    """Return the names of the base's scales for the KV cache, and for the activations of layers that stay quantized."""
    weights = {part for parts in quantized.values() for part in parts} | base.tensors.keys()
    float_modules = set(map(module_of, floated))
    scales = []
    for name in base.stored_tensors:
        is_for_kv_cache = name.rpartition(".")[2].startswith(("k_", "v_"))
        if name not in weights and (is_for_kv_cache or module_of(name) not in float_modules):
            scales.append(name)
    return scales
