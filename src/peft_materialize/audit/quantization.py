"""Whether each stage is merged into weights that are quantized as they were in its training."""

import re
from collections.abc import Iterator, Sequence

from ..adapters.config import AdapterConfig
from ..adapters.files import AdapterFiles
from ..checkpoints.base import Base
from ..findings import Finding, finding
from ..manifest import MergeManifest
from ..quantization.on_load import stated_on_load

_QUANTIZED_NAME = re.compile(r"(?i)(?<![a-z0-9])(bnb|[48]bit|nf4|int[48]|gptq|awq)(?![a-z0-9])")


def _trained_on(files: AdapterFiles) -> str | None:
    """The kind or the method of quantization that the run's files state."""
    stated = files.run.quantization
    if on_load := stated_on_load(stated):
        return on_load.kind
    method = stated.get("quant_method") if isinstance(stated, dict) else stated
    return str(method) if method else None


def first_stage(files: AdapterFiles, kind: str, was_asked: bool) -> Iterator[Finding]:
    """`kind` is how the merge quantizes a base of floats, and `was_asked` whether --base-quantization said so."""
    if (trained_on := _trained_on(files)) and trained_on != kind:
        yield finding(
            "quantization-overridden" if was_asked else "quantization-differs",
            f"{files.label} was trained on a base quantized with {trained_on}, and is merged into "
            + ("the unquantized weights" if kind == "none" else f"{kind} ones"),
        )


def later_stage(files: AdapterFiles, merge: MergeManifest | None, kind: str, was_asked: bool) -> Iterator[Finding]:
    """`merge` is the one that this stage was trained on, if that is known."""
    is_settled = was_asked or (merge and merge.options.get("base_quantization") == kind)
    if trained_on := _trained_on(files):
        yield finding(
            "quantization-differs",
            f"{files.label} was trained on a base quantized with {trained_on}, but nothing is quantized between stages",
            "if the earlier ones were merged for that run, pass their merge as --base",
        )
    elif files.run.config and kind != "none" and not is_settled:
        yield finding(
            "maybe-quantized",
            f"{files.label} was trained on floats, and the first stage on {kind}",
            f"if that stage was merged into the original weights for it, pass --base-quantization none; if not, "
            f"pass {kind}",
        )


def any_had_floats(stages: Sequence[AdapterFiles]) -> bool:
    return any(files.run.config and not _trained_on(files) for files in stages)


def signs_of_quantization(base: Base, first: AdapterFiles, config: AdapterConfig) -> Iterator[Finding]:
    """For a run whose files do not state how its base was loaded."""
    if first.run.quantization or first.run.config:
        return
    named = str(config.get("base_model_name_or_path", "")).rstrip("/").rpartition("/")[2]
    if _QUANTIZED_NAME.search(named) and named != base.label.rpartition("/")[2]:
        yield finding("quantization-unknown", f"{first.label} names {named} as its base, which is a quantized one")
    elif hints := first.run.quantization_hints:
        message = f"{first.label} may have been trained on a quantized base, as in QLoRA: {hints[0]}"
        yield finding("maybe-quantized", message)
