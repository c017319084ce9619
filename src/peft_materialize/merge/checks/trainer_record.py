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
from .sampling import Rows, at_ids, listed_kl, logits_of

# Two runs in low precision are each noisy in their own way, and a few positions make up most of the KL.
NOISE_MARGIN = 10
_INT8_OUTLIER = 6  # LLM.int8 keeps inputs of at least this size as floats


def record_for(merge: AdapterMerge) -> TrainerRecord | None:
    """Return the last adapter's record, if it has logits that the merge is meant to reproduce."""
    recipe = merge.recipe
    file = merge.inputs.adapters[-1].run.record
    is_another_model = set(recipe.scale) != {1} or recipe.combine or recipe.target_modules
    if file is None or is_another_model or recipe.prompts:
        return None
    if any(binding.skips_layers for binding in merge.bindings):
        return None
    record = read_trainer_record(file)
    return record if record.has_logits else None


def recorded_rows(record: TrainerRecord, adapter: Literal["on", "off"]) -> Rows:
    """Return the trainer's listed log-probabilities for all positions, with the adapter on or off."""
    return [row for sample in record.samples for row in getattr(sample, adapter)]


def computed_rows(model: Any, record: TrainerRecord) -> Rows:
    """Run the model on the record's prompts, and return its log-probabilities of the same ids."""
    rows = []
    outputs = logits_of(model, [sample.tokens for sample in record.samples])
    for sample, logits in zip(record.samples, outputs, strict=True):
        if len(logits) != len(sample.ids) or max(map(max, sample.ids)) >= logits.shape[1]:
            raise CheckFailed(
                "the trainer's model had another head or vocabulary than its checkpoint's files give",
                "check the base, and that the head and the embeddings were saved",
            )
        rows += at_ids(logits, sample.ids)
    return rows


def check_reading(live: Any, record: TrainerRecord, tolerance: float) -> None:
    """Raise unless `live`, the PEFT model that the files give, matches the record. It is left in low precision."""
    trainer_on = recorded_rows(record, "on")
    trainer_off = recorded_rows(record, "off")
    ours_on = computed_rows(live, record)
    with live.disable_adapter() if hasattr(live, "disable_adapter") else nullcontext():
        ours_off = computed_rows(live, record)
    noise = listed_kl(ours_on, computed_rows(in_precision(live, record.precision), record))
    effect = listed_kl(trainer_on, trainer_off)
    distance = listed_kl(trainer_on, ours_on)
    # Nothing is rounded for an output here, so a tenth of the tolerance is enough.
    allowed = NOISE_MARGIN * noise + tolerance / 10 * effect + 1e-9
    if distance <= allowed:
        return
    message = (
        f"the checkpoint's files do not give the model that the trainer had: KL to its record is {distance:.3g}, "
        f"where the adapter's whole effect is {effect:.3g} and {record.precision} explains {allowed:.3g}"
    )
    if listed_kl(trainer_off, ours_off) > allowed:
        raise CheckFailed(
            f"{message}. They differ with the adapter off too",
            "pass the base that the trainer had: the same revision and --base-quantization, and each adapter that "
            "was merged into it first as an earlier --adapter",
        )
    raise CheckFailed(message, "the trainer changed more than it saved, or the adapter's files were changed since")


def in_precision(model: Any, precision: str) -> Any:
    """Make an fp32 model compute in float32, float16, bfloat16, int8 or fp8. It is changed in place, and returned."""
    if precision == "float32":
        return model
    dtype = torch.float16 if precision == "float16" else torch.bfloat16
    for parameter in model.parameters():  # buffers such as RoPE's stay exact in a trainer too
        if parameter.is_floating_point():
            parameter.data = cast(parameter.data, dtype)
    if precision in ("int8", "fp8"):
        round_inputs = _round_inputs_to_int8 if precision == "int8" else _round_inputs_to_fp8
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(round_inputs)
    return model


def _round_inputs_to_fp8(module: Any, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """Round each row of a layer's input to E4M3, with a scale of its own, as vLLM does for an FP8 model."""
    values = inputs[0].float()
    scale = values.abs().amax(-1, keepdim=True).clamp(min=1e-12) / torch.finfo(torch.float8_e4m3fn).max
    return ((values / scale).to(torch.float8_e4m3fn).float() * scale).to(inputs[0].dtype)


def _round_inputs_to_int8(module: Any, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """Round each row of a layer's input to 8 bits, apart from its outliers, as LLM.int8 does."""
    values = inputs[0].float()
    is_small = values.abs() < _INT8_OUTLIER
    step = (values.abs() * is_small).amax(-1, keepdim=True).clamp(min=1e-12) / 127
    return torch.where(is_small, (values / step).round() * step, values).to(inputs[0].dtype)
