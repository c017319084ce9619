"""Choosing how a logit check holds its models, and saying before it starts that they will not fit."""

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.memory import total_memory
from peft_materialize.common.units import format_size
from peft_materialize.merge.inputs.adapters.methods import needs_peft
from peft_materialize.merge.planning.adapter_merge import AdapterMerge
from peft_materialize.merge.planning.operation import Operation

# A smaller model is loaded whole by transformers, which is faster, and puts that loader to the test too.
_BY_LAYER_FROM = 1 << 30


def goes_by_layer(operation: Operation) -> bool:
    """For one plain LoRA inside the layers of a decoder, or for a full model that is one."""
    recipe, base = operation.recipe, operation.template
    if recipe.device_map or recipe.max_memory or 4 * operation.plan.param_count < _BY_LAYER_FROM or base is None:
        return False
    from peft_materialize.merge.inputs.ties import BaseLayouts

    from .layer_by_layer import can_read_by_layer

    if not isinstance(operation, AdapterMerge):
        return can_read_by_layer(base.config, BaseLayouts(base, recipe.trust_remote_code).of(base.config))
    binding, layout = operation.bindings[0], operation.bindings[0].layout
    has_more = binding.saved or binding.rows or binding.resized or needs_peft(binding.adapter.config)
    is_plain = not has_more and not any(lora.magnitude for lora in binding.loras.values())
    is_inside = binding.touched.isdisjoint(f"{end}.weight" for end in (layout.input_embedding, layout.output_embedding))
    is_alone = len(operation.bindings) == 1 and not recipe.combine
    return is_alone and is_plain and is_inside and can_read_by_layer(binding.config, layout)


def check_fits_in_memory(operation: Operation) -> None:
    """Otherwise the check holds one whole model in fp32. A device map is checked when the model is loaded."""
    recipe, needed = operation.recipe, 4 * operation.plan.param_count
    memory = total_memory()
    if needed > memory and not (recipe.device_map or recipe.max_memory or goes_by_layer(operation)):
        raise MaterializeError(
            f"the logit check needs the whole model in fp32, {format_size(needed)}, "
            f"and this process may use {format_size(memory)}",
            "train with RecordCallback, merge without --verify, serve the output, and run verify DIR --url URL",
        )
