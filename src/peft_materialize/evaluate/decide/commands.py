"""The commands that build what a row was scored on, for the user to run."""

import shlex
from collections.abc import Iterable, Iterator, Sequence

from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.options.declaration import flag_of
from peft_materialize.common.options.recipe import OPTIONS
from peft_materialize.evaluate.results.rows import Row
from peft_materialize.merge.manifest import MergeManifest, read_manifest

# A manifest has these also where no flag gave them: from the checkpoint's files, or as an older default.
_MAY_BE_IMPLIED = ("base_quantization", "rounding")
# The other options of the key. A scale is given for each adapter, and the size of the shards changes no value.
_ONLY_BY_FLAG = [
    name for name, one in OPTIONS.items() if one.key and name not in (*_MAY_BE_IMPLIED, "scale", "max_shard_size")
]


def _merge_of(row: Row) -> MergeManifest | None:
    manifest = read_manifest(row.current[0].folder)
    return manifest if isinstance(manifest, MergeManifest) else None


def _flags(merge: MergeManifest, names: Iterable[str]) -> list[str]:
    values = {name: merge.options.get(name) for name in names}
    return [
        f"{flag_of(name)}={one}"
        for name, value in values.items()
        if value and value != OPTIONS[name].default
        for one in (value if isinstance(value, list) else [value])
    ]


def _scale_flags(scales: Sequence[float]) -> list[str]:
    return [] if set(scales) <= {1} else [f"--scale={scale:.15g}" for scale in scales]


def _stage_flags(merge: MergeManifest) -> list[str]:
    return [word for stage in merge.adapters[:-1] for word in ("--adapter", stage.path)]


def merge_command(row: Row) -> str | None:
    """With no `--output`. None if the row keeps no manifest."""
    if not (merge := _merge_of(row)):
        return None
    words = ["materialize", "--base", merge.base_model, *_stage_flags(merge)]
    words += ["--model" if merge.model else "--adapter", str(row.joined().path)]
    words += _scale_flags(merge.options.get("scale", []))
    return shlex.join([*words, *_flags(merge, (*_MAY_BE_IMPLIED, *_ONLY_BY_FLAG))])


def average_command(rows: Sequence[Row]) -> str | None:
    """None unless each is one adapter, on one base."""
    if len(rows) < 2:
        return None
    merges = [one for one in map(_merge_of, rows) if one and len(one.adapters) == 1 and not one.model]
    if len(merges) < len(rows) or len({one.base_model for one in merges}) > 1:
        return None
    words = ["materialize", "--base", merges[0].base_model]
    words += [word for row in rows for word in ("--adapter", str(row.joined().path))]
    words += _scale_flags([one.options.get("scale", [1])[0] for one in merges])
    words += _flags(merges[0], ("base_quantization", *_ONLY_BY_FLAG))
    return shlex.join([*words, "--combine", "mean", "--output", "averaged"])


def _needed_flags(row: Row) -> list[str]:
    """Those without which its checkpoint merges into another model."""
    if not (merge := _merge_of(row)):
        return []
    finds_its_stages = any(one.code == "stage-added" for one in merge.findings)
    stages = [] if finds_its_stages else _stage_flags(merge)
    return [*stages, *_scale_flags(merge.options.get("scale", [])), *_flags(merge, _ONLY_BY_FLAG)]


def path_is_not_enough(pick: Row, command: str | None, rivals: Iterable[Row]) -> Iterator[Finding]:
    """A script knows the flags that all rows share, since it gave them. It cannot know which of several won."""
    if (flags := _needed_flags(pick)) and any(_needed_flags(rival) != flags for rival in rivals):
        message = f"{pick.name} was scored with {shlex.join(flags)}, which its path does not tell"
        yield finding("pick-needs-flags", message, f"run {command}, which --json gives as pick.command")
