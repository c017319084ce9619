"""Whether each stage is merged into weights that are quantized as they were in its training."""

import re
from collections.abc import Iterator, Sequence

from peft_materialize.common.findings import Finding, finding
from peft_materialize.formats.quantization.on_load import OnLoad, stated_on_load
from peft_materialize.merge.inputs.adapters.config import AdapterConfig
from peft_materialize.merge.inputs.adapters.files import AdapterFiles
from peft_materialize.merge.inputs.base import Base
from peft_materialize.merge.manifest import MergeManifest

_QUANTIZED_NAME = re.compile(r"(?i)(?<![a-z0-9])(bnb|[48]bit|nf4|int[48]|gptq|awq)(?![a-z0-9])")
_NO_FLAG_GIVES = re.compile(r"(?i)unsloth-bnb|dynamic|gptq|awq")


def has_quantized_name(named: str) -> bool:
    return bool(_QUANTIZED_NAME.search(named.rstrip("/").rpartition("/")[2]))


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
            f"pass {files.run.quantized_base} as --base" if files.run.quantized_base and not was_asked else None,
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


def other_quantized_base(base: Base, first: AdapterFiles) -> Iterator[Finding]:
    """Two 4-bit repos of one model may keep different layers whole."""
    theirs, ours = stated_on_load(first.run.quantization), stated_on_load(base.quantization)
    if (named := first.run.quantized_base) and theirs and ours and _quantized_as(theirs) != _quantized_as(ours):
        message = f"{first.label} was trained on {named}, which is quantized otherwise than {base.label}"
        yield finding("quantization-differs", message, f"pass {named} as --base")


def _quantized_as(how: OnLoad) -> tuple[str, set[str]]:
    return how.kind, set(how.skipped or ()) - {"lm_head"}  # which is left whole by default


def signs_of_quantization(
    base: Base, first: AdapterFiles, config: AdapterConfig, asked: str | None
) -> Iterator[Finding]:
    """For a run whose files do not state how its base was loaded. `asked` is --base-quantization."""
    if first.run.quantization or first.run.config or first.run.quantized_base:
        return
    named = str(config.get("base_model_name_or_path", "")).rstrip("/")
    if has_quantized_name(named) and named.rpartition("/")[2] != base.label.rpartition("/")[2]:
        message = f"{first.label} names {named} as its base, which is a quantized one, and out of reach"
        if asked == "none":
            yield finding("quantization-overridden", f"{message}. It is merged into the unquantized weights")
        else:  # the flag quantizes every layer, which is right only if that repo does
            code = "maybe-quantized" if asked and not _NO_FLAG_GIVES.search(named) else "quantization-unknown"
            yield finding(code, f"{message}, so the layers that it keeps whole are unknown", f"pass {named} as --base")
    elif not asked and (proof := first.run.quantization_proof):
        yield finding("quantization-unknown", f"{first.label} was trained on a quantized base: {proof}")
    elif not asked and (hints := first.run.quantization_hints):
        message = f"{first.label} may have been trained on a quantized base, as in QLoRA: {hints[0]}"
        yield finding("maybe-quantized", message)
