"""Checking a folder against its manifest."""

import re
from pathlib import Path

from ..errors import CheckFailed, MaterializeError
from ..manifest import Manifest, read_manifest
from ..progress import Progress, in_parallel
from ..sources.side_files import holds_weights
from ..storage.digests import LocalFile, was_edited
from ..storage.files import list_files
from ..storage.publish import MANIFEST
from ..storage.staging import is_staging

_AGAIN = "merge it again"
_LITTER = re.compile(r"\.DS_Store|\._.+|Thumbs\.db|desktop\.ini|\.nfs[0-9a-fA-F]{4,}")


def damaged_files(folder: Path, manifest: Manifest) -> dict[str, str]:
    """What sizes alone can tell, by name."""
    problems = {}
    for name, entry in manifest.files.items():
        try:
            if (size := (folder / name).stat().st_size) != entry.size:
                problems[name] = f"has {size} bytes, not {entry.size}"
        except (FileNotFoundError, NotADirectoryError):
            problems[name] = "is missing"
    return problems


def edited_files(folder: Path, manifest: Manifest) -> list[str]:
    """Those that were written after the manifest, and no longer have its digests. Usually none needs reading."""
    stamped = (folder / MANIFEST).stat().st_mtime_ns
    return [name for name, entry in manifest.files.items() if was_edited(folder / name, entry.sha256, stamped)]


def changed_files(folder: Path, manifest: Manifest, workers: int | None, progress: Progress) -> dict[str, str]:
    """What sizes and hashes can tell, by name."""
    listed, problems = manifest.files, damaged_files(folder, manifest)
    files = {name: LocalFile(folder / name) for name in listed if name not in problems}
    progress.on_stage("hashing", sum(file.size for file in files.values()))
    in_parallel(LocalFile.hash, list(files.values()), workers, progress)
    changed = [name for name, file in files.items() if file.sha256 != listed[name].sha256]
    return problems | dict.fromkeys(changed, "has another sha256")


def foreign_files(folder: Path, own: set[str]) -> list[str]:
    """What someone else put there. The notes that a file manager or an NFS client leaves belong to nobody."""
    names = (name for name in list_files(folder) if name not in own and not is_staging(name))
    return [name for name in names if not _LITTER.fullmatch(name.rpartition("/")[2])]


def stray_weights(foreign: list[str]) -> list[str]:
    """Files that a loader could take in place of ours. A harness's own .pt and .npy results are not among them."""
    taken = ("pytorch_model", "adapter_", "consolidated", "model")
    return [
        name
        for name in foreign
        if holds_weights(leaf := name.rpartition("/")[2]) and (leaf.startswith(taken) or leaf.endswith(".safetensors"))
    ]


def check_hashes(folder: Path, workers: int | None, progress: Progress) -> Manifest:
    if not folder.is_dir():
        raise MaterializeError(f"{folder}: no such folder", "pass the folder of a merged model")
    if not (manifest := read_manifest(folder)):
        state = "is damaged or not ours" if (folder / MANIFEST).exists() else "is missing"
        raise CheckFailed(f"{folder} is not a whole merge: {MANIFEST} {state}", _AGAIN)
    if not (listed := manifest.files):
        raise CheckFailed(f"{folder / MANIFEST} has no hashes to check, as from an older script", _AGAIN)
    problems = [f"{name} {problem}" for name, problem in changed_files(folder, manifest, workers, progress).items()]
    hint = f"{_AGAIN}, with --rehash" if problems else "move that file away"
    stray = stray_weights(foreign_files(folder, set(listed)))
    problems += [f"{name} holds weights or an adapter, and is not in the manifest" for name in stray]
    if problems:
        raise CheckFailed("\n  ".join([f"{folder} differs from its manifest", *problems]), hint)
    return manifest
