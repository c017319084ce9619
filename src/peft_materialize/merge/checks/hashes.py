"""Checking a folder against its manifest."""

import re
from contextlib import suppress
from pathlib import Path

from peft_materialize.common.errors import CheckFailed, MaterializeError
from peft_materialize.common.files.digests import REMEMBER_FROM, LocalFile, file_version, sha256_of
from peft_materialize.common.files.disk import list_files
from peft_materialize.common.files.folder_digests import recall_digests, remember_digests
from peft_materialize.common.files.publish import MANIFEST
from peft_materialize.common.files.staging import is_staging
from peft_materialize.common.locations.side_files import holds_weights, is_usual_model_file
from peft_materialize.common.progress import Progress, in_parallel
from peft_materialize.merge.cache.shared_shards import shared_digests
from peft_materialize.merge.manifest import Manifest, read_manifest

_AGAIN = "merge it again"
SET_ASIDE = "set-aside"  # the subfolder for users' files that stood in the place of the merge's
# What transformers, vLLM or sentence-transformers would read, besides the usual files of a model.
_LOADED = re.compile(
    r"(params|modules|hf_quant_config|quant(ize|ization)?_config|audio_tokenizer_config|sentence_\w+_config"
    r"|config_sentence_transformers)\.json|(\d+_(Pooling|Normalize|Dense)|custom_generate)/.*"
)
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


def _versions_of_large_files(folder: Path, manifest: Manifest) -> dict[str, list[int]]:
    large = (name for name, entry in manifest.files.items() if entry.size >= REMEMBER_FROM)
    return {name: file_version((folder / name).stat()) for name in large}


def note_published(folder: Path, manifest: Manifest) -> None:
    """Right after publishing, so that a hit need not read the large files."""
    with suppress(OSError):  # another process is replacing it already
        if versions := _versions_of_large_files(folder, manifest):
            remember_digests(folder, {name: manifest.files[name].sha256 for name in versions}, versions)


def edited_files(folder: Path, manifest: Manifest, workers: int | None, progress: Progress) -> list[str]:
    """Small files are always hashed. A large one is unless it is known to be untouched since it last was."""
    versions = _versions_of_large_files(folder, manifest)
    digests = recall_digests(folder, versions)
    if len(digests) < len(versions):  # sharing a shard with another entry has moved its ctime, or someone wrote
        digests |= shared_digests(versions)
    files = {name: LocalFile(folder / name) for name in manifest.files if name not in digests}
    if unknown := [files[name] for name in versions.keys() & files.keys()]:
        progress.on_stage("hashing", sum(file.size for file in unknown))
        in_parallel(LocalFile.hash, unknown, workers, progress)
    digests |= {name: sha256_of(file) for name, file in files.items()}
    if unknown:
        remember_digests(folder, {name: digests[name] for name in versions}, versions)
    return [name for name, entry in manifest.files.items() if digests[name] != entry.sha256]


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
    names = (name for name in names if not name.startswith(f"{SET_ASIDE}/"))
    return [name for name in names if not _LITTER.fullmatch(name.rpartition("/")[2])]


def stray_weights(foreign: list[str]) -> list[str]:
    """Files that a loader could take in place of ours. A harness's own .pt and .npy results are not among them."""
    taken = ("pytorch_model", "adapter_", "consolidated", "model")
    return [
        name
        for name in foreign
        if holds_weights(leaf := name.rpartition("/")[2]) and (leaf.startswith(taken) or leaf.endswith(".safetensors"))
    ]


def stray_settings(foreign: list[str]) -> list[str]:
    """Files that would change how the model is loaded or prompted, such as a chat template."""
    in_reach = (name for name in foreign if "/" not in name or name.startswith("additional_chat_templates/"))
    return sorted({*filter(is_usual_model_file, in_reach), *filter(_LOADED.fullmatch, foreign)})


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
    stray = stray_weights(foreign := foreign_files(folder, set(listed)))
    problems += [f"{name} would be loaded, and is not in the manifest" for name in stray_settings(foreign)]
    problems += [f"{name} holds weights or an adapter, and is not in the manifest" for name in stray]
    if problems:
        raise CheckFailed("\n  ".join([f"{folder} differs from its manifest", *problems]), hint)
    return manifest
