"""The README of an uploaded merge."""

import re
from typing import Any

import yaml

from peft_materialize.common.files.text import CONFIG_LIMIT
from peft_materialize.common.locations.hub import HubFolder
from peft_materialize.merge.inputs.base import Base
from peft_materialize.merge.manifest import MergeManifest
from peft_materialize.merge.planning.adapter_merge import AdapterMerge

CARD = "README.md"


def _licence(base: Base) -> dict[str, str]:
    file = base.side_files.get(CARD)
    text = file.read(0, min(file.size, CONFIG_LIMIT)).decode("utf-8-sig", "replace") if file else ""
    try:
        front = yaml.safe_load(match[1]) if (match := re.match(r"\s*---\r?\n(.*?)\n---", text, re.DOTALL)) else {}
    except (yaml.YAMLError, ValueError, RecursionError):
        front = {}
    fields = front if isinstance(front, dict) else {}
    return {name: fields[name] for name in ("license", "license_name", "license_link") if fields.get(name)}


def _code(text: str) -> str:
    """A Markdown code span that nothing in the text can end: neither a backtick nor a new line."""
    text = "".join(character if character.isprintable() else " " for character in text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def model_card(merge: AdapterMerge, manifest: MergeManifest) -> bytes:
    """The base that the adapter names stands in for a local one, as the Hub accepts only ids for `base_model`."""
    base, named_base = merge.inputs.base, merge.bindings[0].adapter.config.get("base_model_name_or_path")
    base_id = base.location.repo if isinstance(base.location, HubFolder) else named_base or ""
    front: dict[str, Any] = {"base_model": base_id} if re.fullmatch(r"\w[\w.-]*/[\w.-]+", base_id) else {}
    front |= _licence(base) | {"library_name": "transformers", "tags": ["peft-materialize", "merged-adapter"]}

    def named(label: str, commit: str | None) -> str:
        return f"{_code(label)} at {_code(commit)}" if commit else _code(label.rpartition("/")[2])

    kept = manifest.delta_kept
    adapters = zip(manifest.adapters, manifest.options["scale"], strict=True)
    lines = [
        "# Merged model",
        "",
        "A base model with PEFT adapters merged into its weights. The base's licence applies.",
        "",
        f"- Base: {named(manifest.base_model, manifest.base_commit)}",
        *(f"- Adapter: {named(adapter.path, adapter.commit)}, scale {scale}" for adapter, scale in adapters),
        f"- Dtype: {manifest.dtype}" + (f", which keeps {kept:.1%} of the weight change" if kept is not None else ""),
        "",
        "`merge_manifest.json` has the sha256 of every input and of every file here.",
    ]
    return ("---\n" + yaml.safe_dump(front, sort_keys=False) + "---\n\n" + "\n".join(lines) + "\n").encode()
