"""merge_manifest.json: building it, and reading what it says of a folder."""

from __future__ import annotations

from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .checkpoints.side_files import holds_weights
from .errors import CheckFailed
from .operations.inputs import Inputs, key_of
from .progress import Progress, in_parallel
from .storage.digests import LocalFile
from .storage.files import is_plain_name, list_files, read_object_or_none
from .storage.publish import MANIFEST
from .storage.staging import is_staging
from .version import MERGE_REVISION, __version__

if TYPE_CHECKING:
    from .plan.plan import Plan

MERGE_SCHEMA = "merged_peft_eval_cache_v1"
BLEND_SCHEMA = "blended_model_v1"
Manifest = dict[str, Any]
WARN_BELOW = 0.5
_FP32_NOISE = 3e-7  # an untrained DoRA changes the weights by this much
_WAYS_OUT = "use --dtype float16 or --dtype float32, and serve in that dtype, or use --rounding stochastic"


def common_facts(plan: Plan, contents: dict[str, Any]) -> Manifest:
    import importlib.metadata  # slow to import, and a cache hit builds no manifest

    libraries = ("torch", "transformers", "peft")
    return {
        "key": key_of(contents),
        "merge_revision": MERGE_REVISION,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "engine": plan.engine,
        "versions": {"peft-materialize": __version__} | {name: importlib.metadata.version(name) for name in libraries},
        "param_count": plan.param_count,
        "warnings": plan.warnings,
        "contents": contents,
    }


def merge_manifest(inputs: Inputs, plan: Plan, files: dict[str, Any], rounding: dict[str, Any]) -> Manifest:
    recipe = inputs.recipe
    return {
        "schema": MERGE_SCHEMA,
        "base_model": inputs.base.label,
        "adapter": inputs.adapters[0].label,
        "adapter_sha256": inputs.adapters[0].weights.sha256,
        "dtype": plan.main_dtype,
        "container": plan.facts["container"],
        "optimizer_state_included": False,
        "delta_kept": rounding["delta_kept"],
        "base_commit": inputs.base.location.commit,
        "adapters": [{"path": adapter.label, "commit": adapter.commit} for adapter in inputs.adapters],
        "options": recipe.content_options()
        | {name: getattr(recipe, name) for name in ("allow_partial", "trust_remote_code", "device", "workers")},
        **common_facts(plan, inputs.contents),
        **plan.facts,
        "tensors_merged": len(rounding["tensors"]),
        "files": files,
        "tensors": rounding["tensors"],
    }


def read_manifest(folder: Path) -> Manifest | None:
    """None unless it has one of our schemas."""
    manifest = read_object_or_none(folder / MANIFEST)
    return manifest if manifest and manifest.get("schema") in (MERGE_SCHEMA, BLEND_SCHEMA) else None


def listed_files(manifest: Manifest) -> dict[str, dict[str, Any]] | None:
    """None for an older script's manifest, which has no list, and for a list that points outside its folder."""
    files = manifest.get("files")
    if not files or not isinstance(files, dict):
        return None
    return files if all(is_plain_name(name) and isinstance(entry, dict) for name, entry in files.items()) else None


def damaged_files(folder: Path, manifest: Manifest) -> dict[str, str]:
    """What sizes alone can tell, by name."""
    problems = {}
    for name, entry in (listed_files(manifest) or {}).items():
        try:
            if (size := (folder / name).stat().st_size) != entry.get("size"):
                problems[name] = f"has {size} bytes, not {entry.get('size')}"
        except (FileNotFoundError, NotADirectoryError):
            problems[name] = "is missing"
    return problems


def changed_files(folder: Path, manifest: Manifest, workers: int | None, progress: Progress) -> dict[str, str]:
    """What sizes and hashes can tell, by name."""
    listed, problems = listed_files(manifest) or {}, damaged_files(folder, manifest)
    files = {name: LocalFile(folder / name) for name in listed if name not in problems}
    progress.on_stage("hashing", sum(file.size for file in files.values()))
    in_parallel(LocalFile.hash, list(files.values()), workers, progress)
    changed = [name for name, file in files.items() if file.sha256 != listed[name].get("sha256")]
    return problems | dict.fromkeys(changed, "has another sha256")


def foreign_files(folder: Path, own: set[str]) -> list[str]:
    return [name for name in list_files(folder) if name not in own and not is_staging(name)]


def stray_weights(foreign: list[str]) -> list[str]:
    """Files that a loader could take in place of ours. A harness's own .pt and .npy results are not among them."""
    taken = ("pytorch_model", "adapter_", "consolidated", "model")
    return [
        name
        for name in foreign
        if holds_weights(leaf := name.rpartition("/")[2]) and (leaf.startswith(taken) or leaf.endswith(".safetensors"))
    ]


def warnings_of(manifest: Manifest) -> list[str]:
    warnings, kept = list(manifest.get("warnings", [])), manifest.get("delta_kept")
    changes = [entry["relative_change"] for entry in manifest.get("tensors", {}).values()]
    if changes and all(change is not None and change < _FP32_NOISE for change in changes):
        if manifest["schema"] == MERGE_SCHEMA and any(manifest["options"]["scale"]):
            warnings.append("the adapter changes nothing, as when every lora_B is zero: the output equals the base")
    elif kept is not None and kept < WARN_BELOW:
        warnings.append(
            f"rounding to {manifest['dtype']} lost most of the change: only {kept:.1%} of it is kept (delta_kept); "
            + _WAYS_OUT
        )
    return warnings


def check_delta_kept(manifest: Manifest, least: float | None) -> None:
    kept = manifest.get("delta_kept")
    if least is not None and kept is not None and kept < least:
        raise CheckFailed(
            f"rounding to {manifest['dtype']} keeps {kept:.3g} of the change (delta_kept), "
            f"below --min-delta-kept {least:g}",
            _WAYS_OUT,
        )
