"""Merges and blends of older releases.

Their manifests have no `findings_revision`, and the first release's have no `evidence` either.
"""

from collections.abc import Callable, Container, Mapping
from typing import Any

from msgspec import UNSET

from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.side_files import is_usual_model_file

from .manifest import Manifest, MergeManifest

Contents = dict[str, Any]

# Words of a stored warning -> the code that it has today.
_WARNINGS = {
    "is applied twice": "applied-twice",
    "that stage is left out": "stage-missing",
    "which it is not in the output's tokenizer": "token-ids-differ",
    "the tokenizers disagree": "token-ids-differ",
    "would start them at random": "weights-missing",
    "nothing is quantized between stages": "quantization-differs",
    "was not added to the tokenizer": "arguments-lost",
    "was not carried over": "arguments-lost",
    "do not reach it": "dense-not-combined",
    "vLLM always ties": "head-tied",
    "left out on request": "left-out",
    "partial adapter": "partial",
    "the base is served with": "baseline-differs",
    "--quantize keep kept no": "left-as-floats",
    "of experts as floats": "left-as-floats",
}


def is_older(manifest: Manifest) -> bool:
    return not manifest.findings_revision


def is_first_release(manifest: Manifest) -> bool:
    return manifest.evidence is UNSET


def warnings_as_findings(manifest: Manifest) -> list[Finding]:
    """For where the inputs are not at hand. With them, a hit works its findings out afresh."""
    return [
        finding(next((code for words, code in _WARNINGS.items() if words in text), "older-warning"), text)
        for text in manifest.warnings
    ]


def recipe_options(manifest: MergeManifest) -> dict[str, Any]:
    """The options that repeat a stored merge."""
    options: dict[str, Any] = manifest.contents["options"] | {"rounding": manifest.options.get("rounding")}
    # The first release did not read a checkpoint's quantization. Since then, the options say what was done.
    return options if is_first_release(manifest) else {"base_quantization": "none"} | options


def is_of_same_command(existing: Manifest, ours: Contents, ignore_base: bool = False) -> bool:
    """Whether an older release made it from inputs that we read too, though we read more, or add earlier stages."""
    theirs = existing.contents
    if not is_older(existing) or theirs.keys() - {"run"} != ours.keys() - {"run"}:
        return False
    if not isinstance(theirs["options"], dict):
        return False
    options = dict(ours["options"])
    pairs: list[tuple[dict[str, str], dict[str, str]]] = []
    for part in ours.keys() - {"run", "options"} - ({"base"} if ignore_base else set()):
        if part == "adapters":
            count = len(theirs[part])
            if count > len(ours[part]):
                return False
            pairs += zip(theirs[part], ours[part][-count:], strict=True)
            options["scale"] = options["scale"][-count:]
        else:
            pairs.append((theirs[part], ours[part]))
    if "base_quantization" not in theirs["options"]:  # we may have learnt it from the checkpoint
        options.pop("base_quantization", None)
    same_options = _as_older_releases_keyed(theirs["options"]) == _as_older_releases_keyed(options)
    return same_options and all(old.items() <= new.items() for old, new in pairs)


def _as_older_releases_keyed(options: Mapping[str, Any]) -> dict[str, Any]:
    """They had one key for the default rounding and for --rounding nearest."""
    return {name: value for name, value in options.items() if name != "rounding" or value == "stochastic"}


def has_other_side_files(existing: Manifest, rewritten: Callable[[], Mapping[str, str]]) -> bool:
    """`rewritten` gives the digests of the files that we edit.

    The first release copied a tokenizer's truncation, and the second listed Mamba's layers as FP8.
    """
    stored = {name: record.sha256 for name, record in existing.files.items()}
    return is_older(existing) and not rewritten().items() <= stored.items()


def unlisted_model_files(names: list[str], weights: list[str], of_base: Container[str]) -> list[str]:
    """A manifest from before the first release lists no files. Those that `save_pretrained` writes count as its."""
    own = [name for name in weights if name.startswith(("model", "pytorch_model"))]
    return own + [name for name in names if is_usual_model_file(name) or name in of_base]
