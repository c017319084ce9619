"""What names and shapes alone cannot settle, in a model that transformers does not know."""

from collections.abc import Iterator
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.merge.inputs.ties import BaseLayouts

from .binding import Binding


def refuse_guesses(binding: Binding, layouts: BaseLayouts) -> None:
    """Refuse a change whose effect depends on the model's code."""
    cause = _possibly_tied(binding) or _possibly_transposed(binding, layouts)
    if cause:
        raise MaterializeError(
            f"{binding.adapter.files.label}: it changes {cause}, in a model that transformers does not know",
            layouts.base.hint_for_unknown_model,
        )


def _settings(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the fields of a config and of all its parts."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _settings(value)
        else:
            yield key, value


def _possibly_tied(binding: Binding) -> str | None:
    """Name a changed embedding that the model may also use as its head."""
    settings = list(_settings(binding.config))
    heights = {name: shape[0] for name, shape in binding.layout.shapes.items() if len(shape) == 2}
    vocabulary_sizes = [value for key, value in settings if "vocab" in key]
    matrices = {name for name, height in heights.items() if height in vocabulary_sizes}
    if not matrices:  # the size is padded, or has another name
        greatest = max(heights.values(), default=0)
        tallest = {name for name, height in heights.items() if height == greatest}
        matrices = tallest if len(tallest) <= 2 else set()
    states_tying = any(value is True for key, value in settings if key == "tie_word_embeddings")
    changed = matrices & binding.touched
    if changed and (len(matrices) == 1 or states_tying):
        return f"{min(changed)}, which looks tied to the head"
    return None


def _possibly_transposed(binding: Binding, layouts: BaseLayouts) -> str | None:
    """Name a changed square matrix. PEFT saves one `fan_in_fan_out`, for whichever layer it adapted last."""
    square = {name: lora.kind for name, lora in binding.loras.items() if _is_square(binding.layout.shapes[name])}
    doubtful_kinds = ("conv1d", "linear") if square and layouts.may_have_conv1d else ("conv1d",)
    for name, kind in square.items():
        if kind in doubtful_kinds:
            return f"{name}, which is square and may be stored transposed"
    return None


def _is_square(shape: tuple[int, ...]) -> bool:
    return shape == shape[::-1]
