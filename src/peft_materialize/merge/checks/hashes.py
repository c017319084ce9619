"""Checks a folder's files against its manifest."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from peft_materialize.common.errors import CheckFailed, MaterializeError
from peft_materialize.common.files.digests import REMEMBER_FROM, LocalFile, file_version, sha256_of
from peft_materialize.common.files.disk import list_files
from peft_materialize.common.files.folder_digests import recall_digests, remember_digests
from peft_materialize.common.files.publish import MANIFEST
from peft_materialize.common.files.staging import is_staging
from peft_materialize.common.locations.side_files import holds_weights, is_card_or_licence
from peft_materialize.common.progress import Progress, in_parallel
from peft_materialize.merge.cache.shared_shards import shared_digests
from peft_materialize.merge.inputs.model_files import is_loaded_by_name
from peft_materialize.merge.manifest import FileRecord, Manifest, read_manifest

Records = Mapping[str, FileRecord]
SET_ASIDE = "set-aside"  # the subfolder for users' files that stood in the place of the merge's
_MERGE_AGAIN = "merge it again"
# vLLM takes a folder with one of these for a quantized model. A merge never writes them.
_QUANTIZATION_SETTINGS = re.compile(r"quant(ize|ization)?_config\.json")
# A loader reads a tokenizer's folder only if the model's own code asks for it.
_TOKENIZER_FOLDER = re.compile(r"\w*tokenizer/.*")
_LITTER = re.compile(r"\.DS_Store|\._.+|Thumbs\.db|desktop\.ini|\.nfs[0-9a-fA-F]{4,}")
_WEIGHTS_NAMES = ("pytorch_model", "adapter_", "consolidated", "model")


def files_of_model(manifest: Manifest) -> dict[str, FileRecord]:
    """Return the manifest's files without the card and the licence, which the user may rewrite."""
    return {name: record for name, record in manifest.files.items() if not is_card_or_licence(name)}


def damaged_files(folder: Path, records: Records) -> dict[str, str]:
    """Return what sizes alone can tell: the problem of each file that is missing or has another size."""
    problems = {}
    for name, record in records.items():
        try:
            size = (folder / name).stat().st_size
        except (FileNotFoundError, NotADirectoryError):
            problems[name] = "is missing"
            continue
        if size != record.size:
            problems[name] = f"has {size} bytes, not {record.size}"
    return problems


def _versions_of_large_files(folder: Path, records: Records) -> dict[str, list[int]]:
    large = [name for name, record in records.items() if record.size >= REMEMBER_FROM]
    return {name: file_version((folder / name).stat()) for name in large}


def note_published(folder: Path, manifest: Manifest) -> None:
    """Remember the digests of the large files right after publishing, so that a hit need not read them."""
    with suppress(OSError):  # another process is replacing the folder already
        versions = _versions_of_large_files(folder, manifest.files)
        if versions:
            remember_digests(folder, {name: manifest.files[name].sha256 for name in versions}, versions)


def edited_files(folder: Path, records: Records, workers: int | None, progress: Progress) -> list[str]:
    """List the files that have another digest. A large one is not read if it is untouched since it last was."""
    versions = _versions_of_large_files(folder, records)
    digests = recall_digests(folder, versions)
    if len(digests) < len(versions):  # sharing a shard with another entry has moved its ctime, or someone wrote
        digests |= shared_digests(versions)
    files = {name: LocalFile(folder / name) for name in records if name not in digests}
    large = [files[name] for name in versions.keys() & files.keys()]
    if large:
        progress.on_stage("hashing", sum(file.size for file in large))
        in_parallel(LocalFile.hash, large, workers, progress)
    digests |= {name: sha256_of(file) for name, file in files.items()}
    if large:
        remember_digests(folder, {name: digests[name] for name in versions}, versions)
    return [name for name, record in records.items() if digests[name] != record.sha256]


def changed_files(folder: Path, records: Records, workers: int | None, progress: Progress) -> dict[str, str]:
    """Read every file, and return the problem of each that differs from its record."""
    problems = damaged_files(folder, records)
    files = {name: LocalFile(folder / name) for name in records if name not in problems}
    progress.on_stage("hashing", sum(file.size for file in files.values()))
    in_parallel(LocalFile.hash, list(files.values()), workers, progress)
    changed = [name for name, file in files.items() if file.sha256 != records[name].sha256]
    return problems | dict.fromkeys(changed, "has another sha256")


def foreign_files(folder: Path, own: set[str]) -> list[str]:
    """List what someone else put there. The notes that a file manager or an NFS client leaves belong to nobody."""
    names = [name for name in list_files(folder) if name not in own and not is_staging(name)]
    names = [name for name in names if not name.startswith(f"{SET_ASIDE}/")]
    return [name for name in names if not _LITTER.fullmatch(name.rpartition("/")[2])]


def stray_weights(foreign: list[str]) -> list[str]:
    """List the files that a loader could take in place of ours. A harness's .pt and .npy results are not among them."""
    stray = []
    for name in foreign:
        leaf = name.rpartition("/")[2]
        if holds_weights(leaf) and (leaf.startswith(_WEIGHTS_NAMES) or leaf.endswith(".safetensors")):
            stray.append(name)
    return stray


def stray_settings(foreign: list[str]) -> list[str]:
    """List the files that would change how the model is loaded or prompted, such as a chat template."""
    loaded = [name for name in foreign if is_loaded_by_name(name) and not _TOKENIZER_FOLDER.fullmatch(name)]
    return sorted({*loaded, *filter(_QUANTIZATION_SETTINGS.fullmatch, foreign)})


def check_hashes(folder: Path, workers: int | None, progress: Progress) -> Manifest:
    """Return the folder's manifest if a loader would read just the model that it describes, and raise if not."""
    if not folder.is_dir():
        raise MaterializeError(f"{folder}: no such folder", "pass the folder of a merged model")
    manifest = read_manifest(folder)
    if manifest is None:
        state = "is damaged or not ours" if (folder / MANIFEST).exists() else "is missing"
        raise CheckFailed(f"{folder} is not a whole merge: {MANIFEST} {state}", _MERGE_AGAIN)
    if not manifest.files:
        raise CheckFailed(f"{folder / MANIFEST} has no hashes to check, as from an older script", _MERGE_AGAIN)
    changed = changed_files(folder, files_of_model(manifest), workers, progress)
    foreign = foreign_files(folder, set(manifest.files))
    problems = [f"{name} {problem}" for name, problem in changed.items()]
    problems += [f"{name} would be loaded, and is not in the manifest" for name in stray_settings(foreign)]
    problems += [f"{name} holds weights or an adapter, and is not in the manifest" for name in stray_weights(foreign)]
    if problems:
        hint = f"{_MERGE_AGAIN}, with --rehash" if changed else "move that file away"
        raise CheckFailed("\n  ".join([f"{folder} differs from its manifest", *problems]), hint)
    return manifest
