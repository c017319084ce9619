"""`--quantize fp8`, which stores the language model's linear layers in compressed-tensors' scheme FP8_DYNAMIC."""

import dataclasses
import re

from msgspec import structs

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.findings import finding
from peft_materialize.common.units import format_size
from peft_materialize.formats.architecture.layout import Layout
from peft_materialize.formats.quantization.codes import ByteCodes
from peft_materialize.formats.quantization.compressed_tensors import fp8_dynamic
from peft_materialize.formats.quantization.dequantized import Dequantized
from peft_materialize.formats.quantization.interface import Settings
from peft_materialize.formats.quantization.scaled import Scaled
from peft_materialize.formats.tensors.dtypes import FLOATS
from peft_materialize.merge.compute.plan import Fp8Rows, Plan, PlannedTensor
from peft_materialize.merge.planning.audits.vllm_loading import mamba1_mixers

from .layers import float_layer_names, module_of, with_fused_siblings

_IN_A_BLOCK = re.compile(r".*\.\d+\..*\.weight|.*\.\d+\.weight")
_ROUTER = re.compile(r".*(router.*|[._]gate(\.wg)?)")  # vLLM keeps them as floats
_ALL_EXPERTS = r"re:.*\.experts(\..*)?$"


def to_fp8(plan: Plan, layout: Layout, label: str) -> tuple[Plan, Settings]:
    """Return the plan with its linear layers in FP8, and the `quantization_config` that describes it."""
    chosen = _matrices_to_quantize(plan, layout)
    if not chosen:
        raise MaterializeError(
            f"--quantize fp8 finds no linear layer in the blocks of {label}", "drop the flag to write floats"
        )
    tensors: dict[str, PlannedTensor] = {}
    for name, tensor in plan.tensors.items():
        parts = _codes_and_scales(tensor, name in plan.changed) if name in chosen else [tensor]
        tensors |= {part.name: part for part in parts}
    ignore = float_layer_names(plan, chosen, layout) + _other_towers(layout)
    findings = list(plan.findings)
    stacks = [tensor for tensor in plan.tensors.values() if _is_stack_of_experts(tensor, layout)]
    if stacks:
        if not any(".experts." in name for name in chosen):
            ignore.append(_ALL_EXPERTS)
        message = (
            f"--quantize fp8 leaves {format_size(sum(stack.size for stack in stacks))} of experts as floats, because "
            f"the scheme has no form for a stack of them, such as {stacks[0].name}"
        )
        findings.append(finding("left-as-floats", message))
    return dataclasses.replace(plan, tensors=tensors, findings=tuple(findings), as_floats=plan), fp8_dynamic(ignore)


def _matrices_to_quantize(plan: Plan, layout: Layout) -> set[str]:
    matrices = {name for name, tensor in plan.tensors.items() if len(tensor.shape) == 2 and name.endswith(".weight")}
    suited = {name for name in matrices if _is_suited(plan.tensors[name], layout)}
    mixers = mamba1_mixers(matrices)  # vLLM builds their projections with no quantization
    suited = {name for name in suited if module_of(module_of(name)) not in mixers}
    # A matrix that vLLM fuses with one that stays floats must stay floats too.
    return suited - with_fused_siblings(matrices - suited, suited)


def _is_suited(tensor: PlannedTensor, layout: Layout) -> bool:
    """Return whether a matrix is a linear layer in one of the language model's blocks.

    Heads, embeddings, routers and the towers for images and sound stay floats, as in published FP8 models.
    """
    name = tensor.name
    if tensor.dtype not in FLOATS or not _IN_A_BLOCK.fullmatch(name) or _ROUTER.fullmatch(module_of(name)):
        return False
    placement = layout.placements.get(name)
    if not placement:
        # transformers does not load it, as with a layer for multi-token prediction. We do what the base did.
        return isinstance(tensor.source, Dequantized)
    parameter = placement.parameter
    is_linear = placement.expert is not None or layout.modules.get(module_of(parameter)) == "linear"
    is_plain = (
        not placement.transposed
        and parameter not in layout.rearranged_on_load
        and len(layout.tied_with(parameter)) == 1
    )
    return is_linear and is_plain and parameter.startswith(layout.text_tower)


def _is_stack_of_experts(tensor: PlannedTensor, layout: Layout) -> bool:
    placement = layout.placements.get(tensor.name)
    name = placement.parameter if placement else tensor.name
    return len(tensor.shape) == 3 and bool(re.search(r"expert|moe", name))


def _other_towers(layout: Layout) -> list[str]:
    """Return patterns for the towers beside the language model. vLLM has its own names for the layers in them."""
    if not layout.text_tower:
        return []
    parent = layout.text_tower.rpartition(".")[0]
    siblings = [name for name in layout.modules if name.rpartition(".")[0] == parent and name != layout.text_tower]
    return [rf"re:(.*\.)?{re.escape(name.rpartition('.')[2])}\..*" for name in siblings]


def _codes_and_scales(tensor: PlannedTensor, will_change: bool) -> list[PlannedTensor]:
    """Plan the two tensors that store a matrix in FP8. `will_change` is for an engine that has no edits yet."""
    name = tensor.name
    source = tensor.source
    old_grid = None
    scale_dtype = "BF16" if tensor.dtype == "BF16" else "F32"  # fp16 has too few bits for such small numbers
    if isinstance(source, Scaled) and isinstance(source.codes, ByteCodes) and source.codes.stored.dtype == "F8_E4M3":
        codes = source.codes.stored
        scales = source.scales
        is_fp8_by_row = scales.shape == (tensor.shape[0], 1) and scales.dtype in FLOATS and not source.zeros
        if is_fp8_by_row and not tensor.changes and not will_change:
            return [PlannedTensor(name, codes, codes.dtype), PlannedTensor(f"{name}_scale", scales, scales.dtype)]
        old_grid = source.unrounded()
        source = old_grid
        if scales.dtype != "BF16":
            scale_dtype = "F32"  # so that it holds the old scales exactly
    return [
        structs.replace(tensor, source=source, dtype="F8_E4M3", fp8=Fp8Rows("codes", scale_dtype, old_grid)),
        structs.replace(
            tensor, name=f"{name}_scale", source=source, dtype=scale_dtype, fp8=Fp8Rows("scales", scale_dtype, old_grid)
        ),
    ]
