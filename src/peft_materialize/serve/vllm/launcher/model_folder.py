"""The folder that vLLM is started on: a merge's config and tokenizer, without its weights.

The folder's path is part of the key of vLLM's compile cache. So it lies in our cache and is named after its contents,
and a second start, also on another checkpoint of the run, finds the graphs that the first one compiled.
"""

import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.cache_folder import cache_folder
from peft_materialize.common.files.digests import InputFile, LocalFile, digest_of, sha256_of
from peft_materialize.common.files.disk import list_files
from peft_materialize.serve.vllm.side_folder import write_side_files

_FOLDER = "served-v1"


def make_model_folder(files: Mapping[str, InputFile | bytes], fallback: Path) -> Path:
    """Return a folder that holds exactly these files. It is `fallback` if the cache cannot take them."""
    digests = {name: sha256_of(file) for name, file in files.items()}
    with suppress(OSError, MaterializeError):
        # Each user gets a folder of their own, so that nobody else can change what a server reads.
        folder = cache_folder(_FOLDER) / digest_of([os.getuid(), digests])[:32]
        if not folder.exists():
            _publish(files, folder)
        if folder.stat().st_uid == os.getuid() and _digests_in(folder) == digests:
            os.utime(folder)  # `cache prune` removes the folders that no server has used for long
            return folder
    write_side_files(files, fallback)
    return fallback


def _publish(files: Mapping[str, InputFile | bytes], folder: Path) -> None:
    """Make the folder appear whole, unless another server that starts at the same time is first."""
    staged = Path(tempfile.mkdtemp(dir=folder.parent))
    try:
        write_side_files(files, staged)
        with suppress(OSError):
            staged.rename(folder)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _digests_in(folder: Path) -> dict[str, str]:
    return {name: sha256_of(LocalFile(folder / name)) for name in list_files(folder)}
