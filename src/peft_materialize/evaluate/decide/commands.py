"""The merge that a row was scored on, as options and as commands for the user to run."""

import dataclasses
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.options.declaration import flag_of
from peft_materialize.common.options.recipe import FILE_CHOICES, OPTIONS, MergeOptions
from peft_materialize.evaluate.results.rows import Row
from peft_materialize.merge.manifest import MergeManifest, read_manifest

# A manifest has these also where no flag gave them: from the checkpoint's files, or as an older default.
_MAY_BE_IMPLIED = ("base_quantization", "rounding")
# The other options that change the model. A scale is given for each adapter, and the size of shards changes no value.
_ONLY_BY_FLAG = [
    name
    for name in (*(field.name for field in dataclasses.fields(MergeOptions)), *FILE_CHOICES)
    if name not in (*_MAY_BE_IMPLIED, "scale", "max_shard_size")
]


def scored_merge(row: Row) -> MergeManifest | None:
    """Return the manifest of the merge that the row was scored on, if it keeps one."""
    manifest = read_manifest(row.current[0].folder)
    return manifest if isinstance(manifest, MergeManifest) else None


def _given(merge: MergeManifest, names: Iterable[str]) -> dict[str, Any]:
    """Return those of the named options that the merge had, and that differ from their defaults."""
    values = {name: merge.options.get(name) for name in names}
    return {name: value for name, value in values.items() if value and value != OPTIONS[name].default}


def _as_flags(options: Mapping[str, Any]) -> list[str]:
    flags = []
    for name, value in options.items():
        for item in value if isinstance(value, list) else [value]:
            if name in ("base", "adapter", "model"):
                flags += [flag_of(name), item]
            elif name == "scale":
                flags.append(f"--scale={item:.15g}")
            else:  # joined, since a value may start with a dash
                flags.append(f"{flag_of(name)}={item}")
    return flags


def _scale_option(scales: Sequence[float]) -> dict[str, Any]:
    return {} if set(scales) <= {1} else {"scale": list(scales)}


def _first_stages(merge: MergeManifest) -> list[str]:
    return [stage.path for stage in merge.adapters[:-1]]


def merge_options(row: Row, merge: MergeManifest) -> dict[str, Any]:
    """Return the options that merge the row's checkpoint as it was scored, from where it now lies."""
    checkpoint = str(row.joined().path)
    options: dict[str, Any] = {"base": merge.base_model}
    if merge.model:
        options["model"] = checkpoint
    else:
        options["adapter"] = [*_first_stages(merge), checkpoint]
    return options | _scale_option(merge.options.get("scale", [])) | _given(merge, (*_MAY_BE_IMPLIED, *_ONLY_BY_FLAG))


def merge_command(row: Row) -> str | None:
    """Return the command that merges the row, with no `--output`. It is None if the row keeps no manifest."""
    merge = scored_merge(row)
    return shlex.join(["materialize", *_as_flags(merge_options(row, merge))]) if merge else None


def average_command(rows: Sequence[Row]) -> str | None:
    """Return the command that averages the rows, or None unless they are several single adapters on one base."""
    if len(rows) < 2:
        return None
    merges = [merge for merge in map(scored_merge, rows) if merge and len(merge.adapters) == 1 and not merge.model]
    if len(merges) < len(rows) or len({merge.base_model for merge in merges}) > 1:
        return None
    options = {"base": merges[0].base_model, "adapter": [str(row.joined().path) for row in rows]}
    options |= _scale_option([merge.options.get("scale", [1])[0] for merge in merges])
    options |= _given(merges[0], ("base_quantization", *_ONLY_BY_FLAG))
    return shlex.join(["materialize", *_as_flags(options), "--combine", "mean", "--output", "averaged"])


def _needed_flags(row: Row) -> list[str]:
    """Return the flags without which the row's checkpoint merges into another model."""
    merge = scored_merge(row)
    if not merge:
        return []
    finds_its_stages = any(found.code == "stage-added" for found in merge.findings)
    stages = {"adapter": [] if finds_its_stages else _first_stages(merge)}
    return _as_flags(stages | _scale_option(merge.options.get("scale", [])) | _given(merge, _ONLY_BY_FLAG))


def path_is_not_enough(pick: Row, command: str | None, rivals: Iterable[Row]) -> Iterator[Finding]:
    """Yield a finding if the pick won with flags that a rival did not have.

    A script knows the flags that all rows share, since it gave them. It cannot know which of several won.
    """
    flags = _needed_flags(pick)
    if flags and any(_needed_flags(rival) != flags for rival in rivals):
        message = f"{pick.name} was scored with {shlex.join(flags)}, which its path does not tell"
        yield finding("pick-needs-flags", message, f"run {command}, which --json gives as pick.command")
