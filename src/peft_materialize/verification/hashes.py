"""Checking a folder against its manifest."""

from pathlib import Path

from ..errors import CheckFailed, MaterializeError
from ..output.manifest import Manifest, damaged_files, foreign_files, listed_files, read_manifest, stray_weights
from ..progress import Progress, in_parallel
from ..storage.digests import LocalFile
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
    problems = damaged_files(folder, manifest)
    stray = stray_weights(foreign_files(folder, set(listed)))
    problems += [f"{name} holds weights or an adapter, and is not in the manifest" for name in stray]
    files = {name: LocalFile(folder / name) for name in listed if (folder / name).is_file()}
    names = [name for name, file in files.items() if file.size == listed[name].get("size")]
    progress.on_stage("hashing", sum(files[name].size for name in names))
    digests = in_parallel(lambda name, advance: files[name].hash(advance), names, workers, progress)
    problems += [
        f"{name} has another sha256"
        for name, digest in zip(names, digests, strict=True)
        if digest != listed[name].get("sha256")
    ]
    if problems:
        raise CheckFailed("\n  ".join([f"{folder} differs from its manifest", *problems]), f"delete it and {_AGAIN}")
    return manifest
