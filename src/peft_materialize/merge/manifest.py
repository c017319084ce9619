"""merge_manifest.json. Every field has a default, since an older script's manifest has only a few of them."""

from pathlib import Path
from typing import Any, Literal, Self

import msgspec
from msgspec import UNSET, Struct, UnsetType

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import digest_of
from peft_materialize.common.files.disk import is_plain_name
from peft_materialize.common.files.publish import MANIFEST
from peft_materialize.common.files.text import INDEX_LIMIT, json_bytes, large_json_bytes, parse_object, read_bytes
from peft_materialize.common.findings import Finding, warnings_in
from peft_materialize.common.version import MERGE_REVISION

MERGE_SCHEMA = "merged_peft_eval_cache_v1"
BLEND_SCHEMA = "blended_model_v1"
SPEC_VERSION = 1  # of the form of `contents`. Manifests without one are read by migrations.py
_FIRST = ("schema", "base_model", "adapter", "adapter_sha256", "dtype", "container", "optimizer_state_included")
_LAST = ("files", "tensors")


class FileRecord(Struct, frozen=True):
    """One file of the output."""

    sha256: str
    size: int


class TensorRecord(Struct, frozen=True):
    """How much one tensor changed, and how much of that change survived rounding."""

    delta_kept: float | None
    relative_change: float | None
    rounding: str | UnsetType = UNSET  # how `auto` kept a faint change: by a "gain", or "stochastic"


class AdapterRecord(Struct, frozen=True):
    """Where one adapter was, and its commit if that was the Hub."""

    path: str
    commit: str | None


class LogitReport(Struct, frozen=True):
    """The figures of the logit check. docs/verifying.md explains them."""

    kl: float
    base_kl: float
    kl_ratio: float | None
    top1_agreement: float
    base_top1_agreement: float
    positions: int
    tolerance: float
    conclusive: bool
    reference: Literal["trainer", "peft"] | UnsetType = UNSET  # older releases knew only the second


class Manifest(Struct, frozen=True, kw_only=True, tag_field="schema"):
    """What the manifests of merges and blends have in common."""

    dtype: str = ""
    delta_kept: float | None = None
    rounding_noise: float | UnsetType = UNSET  # for FP8: ‖written − exact‖ / ‖change‖ over the changed tensors
    key: str = ""
    merge_revision: int = 0
    spec_version: int = 0
    created: str = ""
    engine: str = ""
    kernel: str = ""
    versions: dict[str, str] = {}
    param_count: int = 0
    findings: list[Finding] = []
    warnings: list[str] = []  # the message of each finding that is no note
    findings_revision: int = 0
    plan_findings: list[Finding] = []  # those that need the plan. A hit takes them from here
    # The digest of what, outside the key, `plan_findings` were worked out from.
    evidence: str | UnsetType = UNSET
    contents: dict[str, Any] = {}  # what the key is the digest of
    replaced_another: bool = False  # whether its folder has held another merge
    files: dict[str, FileRecord] = {}  # empty: the folder cannot be checked
    tensors: dict[str, TensorRecord] = {}

    def with_findings(self, findings: list[Finding]) -> Self:
        """Return the manifest with these findings, and with their messages as its warnings."""
        return msgspec.structs.replace(self, findings=findings, warnings=warnings_in(findings))

    def as_dict(self) -> dict[str, Any]:
        """Return the fields as the file has them, with the long tables last."""
        values = msgspec.to_builtins(self)
        tables = {name: values.pop(name) for name in _LAST}
        return {name: values[name] for name in (*_FIRST, *values) if name in values} | tables

    def as_bytes(self) -> bytes:
        """Return the file's content.

        The table of tensors is nearly all of it, and takes the fast encoder. The rest may hold a path that is no valid
        Unicode, which that one cannot write.
        """
        values = self.as_dict()
        tensors = large_json_bytes({"tensors": values.pop("tensors")})
        return json_bytes(values).removesuffix(b"\n}\n") + b"," + tensors.removeprefix(b"{")


class MergeManifest(Manifest, frozen=True, kw_only=True, tag=MERGE_SCHEMA):
    """The manifest of a merge of adapters, or of a full fine-tune."""

    base_model: str = ""
    adapter: str = ""
    adapter_sha256: str | None = None
    container: str = ""
    optimizer_state_included: bool = False
    base_commit: str | None = None
    adapters: list[AdapterRecord] = []
    options: dict[str, Any] = {}
    used_files: list[dict[str, str]] = []  # for each checkpoint, the role of each file that the merge read
    layers_merged: int = 0
    tensors_merged: int = 0
    left_out: list[str] = []
    missing_layers: list[str] = []
    model: str | UnsetType = UNSET  # a full fine-tune, which `adapter` then names too
    dequantized: bool | UnsetType = UNSET
    logits: LogitReport | UnsetType = UNSET


class BlendManifest(Manifest, frozen=True, kw_only=True, tag=BLEND_SCHEMA):
    """The manifest of `materialize blend`."""

    a: str = ""
    b: str = ""
    alpha: float = 0.5
    method: str = ""
    rounding: str | UnsetType = UNSET
    max_shard_size: int | None = None
    only_in_a: list[str] = []
    only_in_b: list[str] = []


def key_of(contents: dict[str, Any]) -> str:
    """Return the key of a merge, from the JSON form of its spec."""
    return digest_of([contents, MERGE_REVISION])


def parse_manifest(data: bytes) -> Manifest | None:
    """Return None if it is someone else's file. One of ours that cannot be trusted comes back with no `files`."""
    try:
        stored = parse_object(data, MANIFEST)
    except MaterializeError:
        return None
    kinds: dict[str, type[Manifest]] = {MERGE_SCHEMA: MergeManifest, BLEND_SCHEMA: BlendManifest}
    kind = kinds.get(str(stored.get("schema")))
    if kind is None:
        return None
    try:
        manifest = msgspec.convert(stored, kind)
    except msgspec.ValidationError:
        return kind()
    return manifest if all(map(is_plain_name, manifest.files)) else kind()


def read_manifest(folder: Path) -> Manifest | None:
    """Return None if the folder has no manifest of ours. A file that is there and cannot be read is an error."""
    try:
        return parse_manifest(read_bytes(folder / MANIFEST, INDEX_LIMIT))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
