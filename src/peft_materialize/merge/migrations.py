"""Reads the manifests of older releases. Nothing else knows how they differ from today's.

Those of cf01df3 have no `evidence`. Those of 755396f have no `findings_revision`. Those of 75b1152 have no
`spec_version`. All three hashed and copied every file of a model's folder, and not only what a loader reads.
"""

import re
from collections.abc import Container, Mapping
from typing import Any

from msgspec import UNSET

from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.side_files import holds_weights, is_card_or_licence, is_usual_model_file

from .inputs.model_files import is_loaded_by_name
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
_FOLDERS = ("base", "model", "model A", "model B")  # the parts of `contents` that list one folder's files
_NAMES_OF_WEIGHTS = ("weights", "arrangement", ".metadata")  # in `contents`, beside those that `holds_weights` knows
_NON_LORA = "non_lora_trainables.bin"  # older releases listed it among the adapter's own files
# The run's settings that change tensors. The others change only side files.
_SETTINGS_OF_TENSORS = ("unquantized", "in_container", "quantized_experts")
_OUTPUT_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def predates_spec(manifest: Manifest) -> bool:
    """Return whether the manifest is from 75b1152 or earlier, whose keys were made in another way."""
    return not manifest.spec_version


def is_older(manifest: Manifest) -> bool:
    """Return whether the manifest is from 755396f or earlier, which stored warnings and no findings."""
    return not manifest.findings_revision


def warnings_as_findings(manifest: Manifest) -> list[Finding]:
    """Give each stored warning its code, for where the inputs are not at hand to work the findings out afresh."""
    findings = []
    for text in manifest.warnings:
        code = next((code for words, code in _WARNINGS.items() if words in text), "older-warning")
        findings.append(finding(code, text))
    return findings


def recipe_options(manifest: MergeManifest) -> dict[str, Any]:
    """Return the options that repeat a stored merge."""
    options: dict[str, Any] = manifest.contents["options"] | {"rounding": manifest.options.get("rounding")}
    if manifest.evidence is UNSET:  # the first release did not read a checkpoint's quantization
        return options
    return {"base_quantization": "none"} | options


def current_contents(contents: Contents) -> Contents:
    """Return the `contents` of any release in today's shape: each adapter lists its own extra weights."""
    run = dict(contents.get("run", {}))
    extra_weights = run.pop("extra_weights", [])
    if run.get("unquantized") and isinstance(run["unquantized"][0], list):
        run["unquantized"] = run["unquantized"][0]
    result = {name: part for name, part in contents.items() if name != "run"}
    if run:
        result["run"] = run
    if "adapters" in contents:
        result["adapters"] = [dict(files) for files in contents["adapters"]]
        for index, files in enumerate(result["adapters"]):
            digests = extra_weights[index] if extra_weights else []
            extras = {f"file {number}": digest for number, digest in enumerate(digests, 1)}
            if _NON_LORA in files:
                extras[_NON_LORA] = files.pop(_NON_LORA)
            if extras:
                files["extra_weights"] = extras
    return result


def tensor_files(files: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of one input's digests that decide tensors. Extra weights count by their content alone."""
    weights = {name: digest for name, digest in files.items() if _decides_tensors(name)}
    if "extra_weights" in files:
        weights["extra_weights"] = sorted(files["extra_weights"].values())
    return weights


def _decides_tensors(name: str) -> bool:
    return name in _NAMES_OF_WEIGHTS or (holds_weights(name) and not is_loaded_by_name(name))


def model_files(files: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of one input's digests that every release has hashed, and that are part of the model."""
    by_name = {name: digest for name, digest in files.items() if is_loaded_by_name(name) and not name.endswith(".py")}
    return by_name | tensor_files(files)


def is_of_same_command(stored: Manifest, theirs: Contents, wanted: Contents, ignore_base: bool) -> bool:
    """Return whether an older release made it from the inputs and options that are wanted now.

    We may read more or fewer of the files near those inputs than it did, and may add earlier stages. `theirs` has
    the manifest's contents in today's shape.
    """
    parts = theirs.keys() - {"run", "how"}
    if parts != wanted.keys() - {"run", "how"} or not isinstance(theirs["options"], dict):
        return False
    options = dict(wanted["options"])
    pairs = [
        (theirs[part], wanted[part]) for part in parts.intersection(_FOLDERS) if not (ignore_base and part == "base")
    ]
    if "adapters" in theirs:
        count = len(theirs["adapters"])
        if count > len(wanted["adapters"]):
            return False
        pairs += zip(theirs["adapters"], wanted["adapters"][len(wanted["adapters"]) - count :], strict=True)
        options["scale"] = options["scale"][-count:]
    if "base_quantization" not in theirs["options"]:  # we may have learnt it from the checkpoint
        options.pop("base_quantization", None)
    if is_older(stored) and options.get("rounding") == "always nearest":  # it had one key for this and the default
        options["rounding"] = "nearest"
    elif is_older(stored) and options.get("rounding") == "nearest" and "rounding" not in theirs["options"]:
        del options["rounding"]  # as a blend has it
    return theirs["options"] == options and all(_is_same_input(old, new) for old, new in pairs)


def _is_same_input(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Each file that both have is the same, and the old weights are all still there."""
    shared = (old.keys() & new.keys()) - {"extra_weights"}
    return all(old[name] == new[name] for name in shared) and all(name in new for name in old if _decides_tensors(name))


def other_tensors(theirs: Contents, wanted: Contents) -> str | None:
    """For an older merge of the same command, say why its tensors are not those that we would write."""
    if len(theirs.get("adapters", ())) != len(wanted.get("adapters", ())):
        return "it lacks an earlier stage"
    if theirs["options"] != wanted["options"]:
        return "it did not quantize or round the weights as we do now"
    if not all(_is_same_input(theirs[part], wanted[part]) for part in theirs.keys() & _FOLDERS):
        return "it took other weights for the base"
    for old, new in zip(theirs.get("adapters", ()), wanted.get("adapters", ()), strict=True):
        if tensor_files(old) != tensor_files(new):
            return "it took other files beside the adapter for trained weights"
    for name in _SETTINGS_OF_TENSORS:
        if theirs.get("run", {}).get(name) != wanted.get("run", {}).get(name):
            return f"it did not follow the run's settings ({name})"
    return None


def other_side_file(stored: Manifest, wanted: Mapping[str, str]) -> str | None:
    """Return the name of a side file that differs from the stored merge's. `wanted` has the digests of today's."""
    for name, digest in wanted.items():
        if name not in stored.files or stored.files[name].sha256 != digest:
            return name
    return next((name for name in stored.files if name not in wanted and is_loaded_by_name(name)), None)


def needless_files(stored: Manifest, wanted: Container[str]) -> list[str]:
    """List the logs, data and other files that an older release copied. `wanted` has today's side files."""
    return [
        name
        for name in stored.files
        if not (
            name in wanted or _OUTPUT_WEIGHTS.fullmatch(name) or is_card_or_licence(name) or is_loaded_by_name(name)
        )
    ]


def unlisted_model_files(names: list[str], weights: list[str], of_base: Container[str]) -> list[str]:
    """A manifest from before the first release lists no files. Those that `save_pretrained` writes count as its."""
    own = [name for name in weights if name.startswith(("model", "pytorch_model"))]
    return own + [name for name in names if is_usual_model_file(name) or is_card_or_licence(name) or name in of_base]
