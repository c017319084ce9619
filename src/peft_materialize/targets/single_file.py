"""Writing all of a plan's tensors into one safetensors file."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import MaterializeError
from ..kernels.kernel import Arithmetic, rounding_facts
from ..progress import Progress, in_parallel
from ..storage.digests import LocalFile
from ..storage.files import require_space
from ..storage.publish import new_file
from ..tensors.files import read_header
from .shards import Shard

if TYPE_CHECKING:
    from ..plan.plan import Plan

# The file has no manifest, so its metadata tells a later run that it may be replaced.
_MARK = {"written_by": "peft-materialize"}
NAME_TAKEN = "choose another name; --overwrite replaces only a file that materialize wrote"


def _is_ours(path: Path) -> bool:
    try:
        return _MARK.items() <= read_header(LocalFile(path))[1].items()
    except MaterializeError:
        return False


def write_file(
    plan: Plan,
    target: Path,
    arithmetic: Arithmetic,
    overwrite: bool,
    progress: Progress,
    gate: Callable[[dict[str, Any]], None] = lambda rounding: None,
) -> None:
    shard = Shard(target.name, list(plan.tensors.values()), {"format": "pt"} | _MARK)
    with new_file(target, lambda path: overwrite and _is_ours(path), NAME_TAKEN) as staged:
        require_space(target.parent, shard.size)
        progress.on_stage("writing", shard.size)
        [(_, measures)] = in_parallel(lambda one, advance: one.write(staged, arithmetic, advance), [shard], 1, progress)
        gate(rounding_facts(measures))
