"""`blend`: two safetensors files, or two model folders, interpolated."""

from pathlib import Path
from typing import Any

from ..checkpoints.base import CONFIG, open_base
from ..checkpoints.location import LocalFolder
from ..errors import MaterializeError, os_errors
from ..kernels.kernel import Arithmetic, rounding_facts
from ..manifest import BLEND_SCHEMA, Manifest, common_facts
from ..progress import Progress
from ..storage.digests import LocalFile
from ..storage.files import json_bytes, require_space
from ..targets.folder import Destination, refuse_inputs
from ..targets.shards import write_folder
from ..targets.single_file import write_file
from ..tensors.files import read_tensors
from ..units import counted
from .blend_pair import line_up
from .blend_plan import plan_blend
from .inputs import Hashing, digests


def blend(
    a: Path, b: Path, out: Path, alpha: float, method: str, options: dict[str, Any], progress: Progress
) -> dict[str, Any]:
    """`options` are parsed ones: overwrite, max_shard_size, workers and rehash."""
    with os_errors(out):
        if absent := [path for path in (a, b) if not path.exists()]:
            raise MaterializeError(f"{absent[0]}: no such file or folder", "check the path")
        if a.is_dir() != b.is_dir():
            raise MaterializeError(f"one of {a} and {b} is a file and one a folder", "give two of a kind")
        refuse_inputs(out, [a, b])
        if a.is_dir():
            manifest, cached = _blend_folders(a, b, out, alpha, method, options, progress)
            warnings = manifest["warnings"]
        else:
            plan = plan_blend(read_tensors(LocalFile(a)), read_tensors(LocalFile(b)), alpha, method)
            write_file(plan, out, Arithmetic(), options.get("overwrite", False), progress)
            manifest, cached, warnings = {}, False, plan.warnings
    for warning in warnings:
        progress.on_warning(warning)
    return {"path": str(out), "cached": cached, "manifest": manifest or None, "warnings": warnings}


def _blend_folders(
    a: Path, b: Path, out: Path, alpha: float, method: str, options: dict[str, Any], progress: Progress
) -> tuple[Manifest, bool]:
    first, second = (open_base(LocalFolder(path)) for path in (a, b))
    pair = line_up(first, second)
    plan = plan_blend(pair.a, pair.b, alpha, method)
    if extra := plan.facts["only_in_b"]:
        plan.warnings.append(f"A's config may not know {counted(len(extra), 'tensor')} of B alone, from {extra[0]}")
    plan.side_files = dict(first.side_files)
    if pair.config != first.stored_config:
        plan.side_files[CONFIG] = json_bytes(pair.config)
    used = second.weights_files | second.index | {CONFIG: second.side_files[CONFIG]}
    limit, workers, rehash = options.get("max_shard_size"), options.get("workers"), options.get("rehash", False)
    Hashing([*first.files.values(), *used.values()], rehash).run(workers, progress)
    settings = {"alpha": alpha, "method": method, "max_shard_size": limit}
    contents = {"model A": digests(first.files), "model B": digests(used), "options": settings}

    def write(folder: Path) -> Manifest:
        require_space(folder.parent, plan.size)
        files, measures = write_folder(plan, folder, limit, Arithmetic(), workers, progress)
        facts = {"schema": BLEND_SCHEMA, "a": str(a), "b": str(b), "dtype": plan.main_dtype, **settings}
        return facts | common_facts(plan, contents) | plan.facts | {"files": files} | rounding_facts(measures)

    destination = Destination(out, contents, options.get("overwrite", False), rehash)
    return (hit, True) if (hit := destination.look()) else destination.build(write, progress)
