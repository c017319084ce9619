"""What names and shapes alone cannot settle, in a model that transformers does not know."""

from collections.abc import Iterator
from typing import Any

from peft_materialize.common.errors import MaterializeError

from .binding import Binding


def refuse_guesses(binding: Binding, may_have_conv1d: bool) -> None:
    if cause := _tied(binding) or _square(binding, may_have_conv1d):
        raise MaterializeError(
            f"{binding.adapter.files.label}: it changes {cause}, in a model that transformers does not know",
            "add --trust-remote-code, if the base brings its own code",
        )


def _settings(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield from _settings(value) if isinstance(value, dict) else [(key, value)]


def _tied(binding: Binding) -> str | None:
    settings = list(_settings(binding.config))
    heights = {name: shape[0] for name, shape in binding.layout.shapes.items() if len(shape) == 2}
    sizes = [value for key, value in settings if "vocab" in key]
    matrices = {name for name, height in heights.items() if height in sizes}
    if not matrices:  # the size is padded, or has another name
        greatest = max(heights.values(), default=0)
        tallest = {name for name, height in heights.items() if height == greatest}
        matrices = tallest if len(tallest) <= 2 else set()
    stated = any(value is True for key, value in settings if key == "tie_word_embeddings")
    changed = matrices & binding.touched
    return f"{min(changed)}, which looks tied to the head" if changed and (len(matrices) == 1 or stated) else None


def _square(binding: Binding, may_have_conv1d: bool) -> str | None:
    """PEFT saves one `fan_in_fan_out`, for whichever layer it adapted last."""
    for name, lora in binding.loras.items():
        shape = binding.layout.shapes[name]
        if shape == shape[::-1] and (lora.kind == "conv1d" or (lora.kind == "linear" and may_have_conv1d)):
            return f"{name}, which is square and may be stored transposed"
    return None
