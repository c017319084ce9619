"""Whether each stage is merged into weights that are quantized as they were in its training."""

import re
from collections.abc import Iterator, Sequence

from peft_materialize.common.findings import Finding, finding
from peft_materialize.formats.quantization.on_load import OnLoad, stated_on_load
from peft_materialize.merge.inputs.adapters.reading import read_config
from peft_materialize.merge.inputs.base import Base
from peft_materialize.merge.inputs.scan.checkpoint import Checkpoint
from peft_materialize.merge.inputs.scan.run_facts import quantization_kind
from peft_materialize.merge.manifest import MergeManifest

_QUANTIZED_NAME = re.compile(r"(?i)(?<![a-z0-9])(bnb|[48]bit|nf4|int[48]|gptq|awq)(?![a-z0-9])")
_NO_FLAG_GIVES = re.compile(r"(?i)unsloth-bnb|dynamic|gptq|awq")  # --base-quantization cannot repeat such a repo


def has_quantized_name(named: str) -> bool:
    """Return whether a model's name says that it is quantized, as "Llama-3-8B-bnb-4bit" does."""
    return bool(_QUANTIZED_NAME.search(_last_part(named)))


def _last_part(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2]


def first_stage(checkpoint: Checkpoint, kind: str, was_asked: bool) -> Iterator[Finding]:
    """Compare the run's quantization with the merge's `kind`. `was_asked` is whether --base-quantization gave that."""
    trained_on = quantization_kind(checkpoint.run.quantization)
    if not trained_on or trained_on == kind:
        return
    weights = "the unquantized weights" if kind == "none" else f"{kind} ones"
    message = f"{checkpoint.label} was trained on a base quantized with {trained_on}, and is merged into {weights}"
    if was_asked:
        yield finding("quantization-overridden", message)
    else:
        named = checkpoint.run.quantized_base
        yield finding("quantization-differs", message, f"pass {named} as --base" if named else None)


def later_stage(checkpoint: Checkpoint, merge: MergeManifest | None, kind: str, was_asked: bool) -> Iterator[Finding]:
    """Check a stage that follows another. `merge` is the one that it was trained on, if that is known."""
    trained_on = quantization_kind(checkpoint.run.quantization)
    is_settled = was_asked or (merge and merge.options.get("base_quantization") == kind)
    if trained_on:
        yield finding(
            "quantization-differs",
            f"{checkpoint.label} was trained on a base quantized with {trained_on}, "
            "but nothing is quantized between stages",
            "if the earlier ones were merged for that run, pass their merge as --base",
        )
    elif checkpoint.run.config and kind != "none" and not is_settled:
        yield finding(
            "maybe-quantized",
            f"{checkpoint.label} was trained on floats, and the first stage on {kind}",
            "if that stage was merged into the original weights for it, pass --base-quantization none; "
            f"if not, pass {kind}",
        )


def any_had_floats(stages: Sequence[Checkpoint]) -> bool:
    """Return whether some stage's config shows that its base was not quantized."""
    return any(stage.run.config and not quantization_kind(stage.run.quantization) for stage in stages)


def other_quantized_base(base: Base, first: Checkpoint) -> Iterator[Finding]:
    """Compare two stored bitsandbytes repos of one model, which may keep different layers whole."""
    named = first.run.quantized_base
    theirs = stated_on_load(first.run.quantization)
    ours = stated_on_load(base.quantization)
    if named and theirs and ours and _quantized_as(theirs) != _quantized_as(ours):
        message = f"{first.label} was trained on {named}, which is quantized otherwise than {base.label}"
        yield finding("quantization-differs", message, f"pass {named} as --base")


def _quantized_as(how: OnLoad) -> tuple[str, set[str]]:
    return how.kind, set(how.skipped or ()) - {"lm_head"}  # the head is left whole by default


def signs_of_quantization(base: Base, first: Checkpoint, asked: str | None) -> Iterator[Finding]:
    """Look for traces in a run whose files do not state how its base was loaded. `asked` is --base-quantization."""
    run = first.run
    if run.quantization or run.config or run.quantized_base:
        return
    named = str(read_config(first.adapter).get("base_model_name_or_path", "")).rstrip("/")
    if has_quantized_name(named) and _last_part(named) != _last_part(base.label):
        yield _named_base_out_of_reach(first.label, named, asked)
    elif not asked and run.quantization_proof:
        yield finding(
            "quantization-unknown", f"{first.label} was trained on a quantized base: {run.quantization_proof}"
        )
    elif not asked and run.quantization_hint:
        message = f"{first.label} may have been trained on a quantized base, as in QLoRA: {run.quantization_hint}"
        yield finding("maybe-quantized", message)


def _named_base_out_of_reach(label: str, named: str, asked: str | None) -> Finding:
    message = f"{label} names {named} as its base, which is a quantized one, and out of reach"
    if asked == "none":
        return finding("quantization-overridden", f"{message}. It is merged into the unquantized weights")
    # The flag quantizes every layer, which is right only if that repo does.
    code = "maybe-quantized" if asked and not _NO_FLAG_GIVES.search(named) else "quantization-unknown"
    return finding(code, f"{message}, so the layers that it keeps whole are unknown", f"pass {named} as --base")
