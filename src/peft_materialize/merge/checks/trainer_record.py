"""Comparing our reading of a checkpoint with what the trainer itself recorded.

The trainer computed in its own precision, so the two differ even if the reading is right. That noise is measured, by
running our model once more in that precision.
"""

from contextlib import nullcontext
from typing import Any, Literal

import torch

from peft_materialize.common.errors import CheckFailed
from peft_materialize.merge.inputs.adapters.record import TrainerRecord, read_trainer_record
from peft_materialize.merge.planning.adapter_merge import AdapterMerge

from .layer_by_layer import cast
from .sampling import at_ids, listed_kl, logits_of

# Two runs in low precision are each noisy in their own way, and a few positions make up most of the KL.
NOISE_MARGIN = 10


def record_for(merge: AdapterMerge) -> TrainerRecord | None:
    """The last adapter's record, if the merge is meant to be the trained model and is checked on its prompts."""
    recipe, file = merge.recipe, merge.inputs.adapters[-1].run.record
    if file is None or set(recipe.scale) != {1} or recipe.combine or recipe.target_modules or recipe.prompts:
        return None
    return None if any(binding.skips_layers for binding in merge.bindings) else read_trainer_record(file)


def recorded(record: TrainerRecord, which: Literal["on", "off"]) -> list[list[float]]:
    return [row for sample in record.samples for row in getattr(sample, which)]


def computed(model: Any, record: TrainerRecord) -> list[list[float]]:
    rows = []
    outputs = logits_of(model, [sample.tokens for sample in record.samples])
    for sample, values in zip(record.samples, outputs, strict=True):
        if len(values) != len(sample.ids) or max(map(max, sample.ids)) >= values.shape[1]:
            raise CheckFailed(
                "the trainer's model had another head or vocabulary than its checkpoint's files give",
                "check the base, and that the head and the embeddings were saved",
            )
        rows += at_ids(values, sample.ids)
    return rows


def check_reading(live: Any, record: TrainerRecord, tolerance: float) -> None:
    """`live` is the PEFT model that the files give. It is left in the trainer's precision.

    Nothing is rounded for an output here, so a tenth of the tolerance is enough.
    """
    on, off = recorded(record, "on"), recorded(record, "off")
    ours = computed(live, record)
    with live.disable_adapter() if hasattr(live, "disable_adapter") else nullcontext():
        ours_off = computed(live, record)
    noise = listed_kl(ours, computed(in_precision(live, record.precision), record))
    effect, distance = listed_kl(on, off), listed_kl(on, ours)
    if distance <= (allowed := NOISE_MARGIN * noise + tolerance / 10 * effect + 1e-9):
        return
    message = (
        f"the checkpoint's files do not give the model that the trainer had: KL to its record is {distance:.3g}, "
        f"where the adapter's whole effect is {effect:.3g} and {record.precision} explains {allowed:.3g}"
    )
    if listed_kl(off, ours_off) > allowed:
        raise CheckFailed(
            f"{message}. They differ with the adapter off too",
            "pass the base that the trainer had: the same revision and --base-quantization, and each adapter that "
            "was merged into it first as an earlier --adapter",
        )
    raise CheckFailed(message, "the trainer changed more than it saved, or the adapter's files were changed since")


def in_precision(model: Any, precision: str) -> Any:
    if precision == "float32":
        return model
    for parameter in model.parameters():
        if parameter.is_floating_point():  # buffers such as RoPE's stay exact in a trainer too
            parameter.data = cast(parameter.data, torch.float16 if precision == "float16" else torch.bfloat16)
    for module in model.modules() if precision == "int8" else ():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(_round_inputs)
    return model


def _round_inputs(module: Any, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """LLM.int8 rounds each row of its input to 8 bits too, but for values of 6 or more."""
    values = inputs[0].float()
    is_small = values.abs() < 6
    step = (values.abs() * is_small).amax(-1, keepdim=True).clamp(min=1e-12) / 127
    return torch.where(is_small, (values / step).round() * step, values).to(inputs[0].dtype)
