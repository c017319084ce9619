"""Choosing how a logit check holds its models, and saying before it starts that they will not fit."""

from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.memory import total_memory
from peft_materialize.common.units import format_size
from peft_materialize.merge.inputs.adapters.binding import Binding
from peft_materialize.merge.inputs.adapters.methods import needs_peft
from peft_materialize.merge.inputs.base import Base
from peft_materialize.merge.inputs.ties import BaseLayouts
from peft_materialize.merge.planning.adapter_merge import AdapterMerge
from peft_materialize.merge.planning.operation import Operation

# A smaller model is loaded whole by transformers, which is faster, and puts that loader to the test too.
_BY_LAYER_FROM = 1 << 30


def goes_by_layer(operation: Operation) -> bool:
    """Return whether the logit check reads its models from disk a layer at a time.

    That works for a large decoder: as a full model, or with one plain LoRA inside its layers.
    """
    base = operation.main_input
    if base is None or not _is_worth_reading_by_layer(operation):
        return False
    if not isinstance(operation, AdapterMerge):
        return _is_plain_decoder(base, base.config, operation)
    if len(operation.bindings) > 1 or operation.recipe.combine:
        return False
    binding = operation.bindings[0]
    return _is_plain_lora_inside_layers(binding) and _is_plain_decoder(base, binding.config, operation)


def merged_model_goes_by_layer(model: Base, operation: Operation) -> bool:
    """Return whether the operation's result, `model`, is run a layer at a time. Its adapters' kind does not matter."""
    return _is_worth_reading_by_layer(operation) and _is_plain_decoder(model, model.config, operation)


def check_fits_in_memory(operation: Operation) -> None:
    """Raise if the logit check needs a whole model in fp32 that does not fit. A device map is checked on loading."""
    recipe = operation.recipe
    needed = 4 * operation.plan.param_count
    memory = total_memory()
    if needed > memory and not (recipe.device_map or recipe.max_memory or goes_by_layer(operation)):
        raise MaterializeError(
            f"the logit check needs the whole model in fp32, {format_size(needed)}, "
            f"and this process may use {format_size(memory)}",
            "train with RecordCallback, merge without --verify, serve the output, and run verify DIR --url URL",
        )


def _is_worth_reading_by_layer(operation: Operation) -> bool:
    has_device_map = operation.recipe.device_map or operation.recipe.max_memory
    return not has_device_map and 4 * operation.plan.param_count >= _BY_LAYER_FROM


def _is_plain_decoder(base: Base, config: dict[str, Any], operation: Operation) -> bool:
    from .layer_by_layer import can_read_by_layer  # it imports torch

    layout = BaseLayouts(base, operation.recipe.trust_remote_code).of(config)
    return can_read_by_layer(config, layout)


def _is_plain_lora_inside_layers(binding: Binding) -> bool:
    if binding.saved or binding.rows or binding.resized or needs_peft(binding.adapter.config):
        return False
    if any(lora.magnitude for lora in binding.loras.values()):  # DoRA
        return False
    ends = (binding.layout.input_embedding, binding.layout.output_embedding)
    return binding.touched.isdisjoint(f"{module}.weight" for module in ends)
