"""Checking a folder against its manifest."""

from pathlib import Path

from ..errors import CheckFailed, MaterializeError
from ..manifest import Manifest, changed_files, foreign_files, listed_files, read_manifest, stray_weights
from ..progress import Progress
from ..storage.publish import MANIFEST

_AGAIN = "merge it again"


def check_hashes(folder: Path, workers: int | None, progress: Progress) -> Manifest:
    if not folder.is_dir():
        raise MaterializeError(f"{folder}: no such folder", "pass the folder of a merged model")
    if not (manifest := read_manifest(folder)):
        state = "is damaged or not ours" if (folder / MANIFEST).exists() else "is missing"
        raise CheckFailed(f"{folder} is not a whole merge: {MANIFEST} {state}", _AGAIN)
    if not (listed := listed_files(manifest)):
        raise CheckFailed(f"{folder / MANIFEST} has no hashes to check, as from an older script", _AGAIN)
    problems = [f"{name} {problem}" for name, problem in changed_files(folder, manifest, workers, progress).items()]
    hint = f"{_AGAIN}, with --rehash" if problems else "move that file away"
    stray = stray_weights(foreign_files(folder, set(listed)))
    problems += [f"{name} holds weights or an adapter, and is not in the manifest" for name in stray]
    if problems:
        raise CheckFailed("\n  ".join([f"{folder} differs from its manifest", *problems]), hint)
    return manifest
