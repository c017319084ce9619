"""The model card of an uploaded merge."""

import re
from typing import Any

import yaml

from peft_materialize.common.locations.hub import HubFolder
from peft_materialize.common.locations.side_files import CARD
from peft_materialize.merge.inputs.adapters.reading import read_config
from peft_materialize.merge.manifest import Manifest, MergeManifest
from peft_materialize.merge.planning.adapter_merge import AdapterMerge
from peft_materialize.merge.planning.finished_model import FinishedModel
from peft_materialize.merge.planning.operation import Operation

EVALUATION = "evaluation.json"  # beside the card of a shipped model, with its scores
_FRONT_MATTER = re.compile(r"\s*---\r?\n(.*?)\n---", re.DOTALL)
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_LICENCE_FIELDS = ("license", "license_name", "license_link")


def card_for_hub(operation: Operation, manifest: Manifest) -> bytes | None:
    """Return the card of an upload, or None for a model that gets none."""
    if isinstance(operation, FinishedModel):
        return operation.extra.get(CARD)
    if isinstance(operation, AdapterMerge) and isinstance(manifest, MergeManifest):
        return _card_of_merge(operation, manifest)
    return None


def front_matter(card: bytes) -> dict[str, Any]:
    """Return the metadata at the top of a card. It is empty if the card has none that can be read."""
    match = _FRONT_MATTER.match(card.decode("utf-8-sig", "replace"))
    try:
        fields = yaml.safe_load(match[1]) if match else {}
    except (yaml.YAMLError, ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def licence_of(card: bytes) -> dict[str, str]:
    """Return the fields of a card's metadata that state its licence."""
    fields = front_matter(card)
    return {name: fields[name] for name in _LICENCE_FIELDS if fields.get(name)}


def one_line(text: str) -> str:
    """Replace each line break and other unprintable character with a space."""
    return "".join(character if character.isprintable() else " " for character in text)


def code_span(text: str) -> str:
    """Return a Markdown code span that nothing in the text can end: neither a backtick nor a new line."""
    text = one_line(text)
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (longest_run + 1)
    return f"{fence} {text} {fence}" if longest_run else f"`{text}`"


def hub_id_of_base(merge: Operation) -> str | None:
    """Return the base's id on the Hub, if it is known. For a local base, the one that the adapter names stands in."""
    base = merge.inputs.base if isinstance(merge, AdapterMerge) else getattr(merge, "base", None)
    if base and isinstance(base.location, HubFolder):
        return base.location.repo
    if not isinstance(merge, AdapterMerge):
        return None
    named = read_config(merge.spec.adapters[0]).get("base_model_name_or_path", "")
    return str(named) if _HUB_ID.fullmatch(named) else None


def _card_of_merge(merge: AdapterMerge, manifest: MergeManifest) -> bytes:
    base_id = hub_id_of_base(merge)
    metadata: dict[str, Any] = {"base_model": base_id} if base_id else {}
    metadata |= licence_of(merge.cards().get(CARD, b""))
    metadata |= {"library_name": "transformers", "tags": ["peft-materialize", "merged-adapter"]}
    dtype = f"- Dtype: {manifest.dtype}"
    if manifest.delta_kept is not None:
        dtype += f", which keeps {manifest.delta_kept:.1%} of the weight change"
    adapters = zip(manifest.adapters, manifest.options["scale"], strict=True)
    lines = [
        "# Merged model",
        "",
        "A base model with PEFT adapters merged into its weights. The base's licence applies.",
        "",
        f"- Base: {_named(manifest.base_model, manifest.base_commit)}",
        *(f"- Adapter: {_named(adapter.path, adapter.commit)}, scale {scale}" for adapter, scale in adapters),
        dtype,
        "",
        "`merge_manifest.json` has the sha256 of every input and of every file here.",
    ]
    return ("---\n" + yaml.safe_dump(metadata, sort_keys=False) + "---\n\n" + "\n".join(lines) + "\n").encode()


def _named(label: str, commit: str | None) -> str:
    """A local input is named without its folders."""
    if commit:
        return f"{code_span(label)} at {code_span(commit)}"
    return code_span(label.rpartition("/")[2])
