"""Hashing many inputs at once."""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from peft_materialize.common.errors import Cancelled
from peft_materialize.common.progress import Advance, Progress, in_parallel

from .digests import InputFile


class Hashing:
    """The work of hashing those of `files` whose digests are not known yet. `rehash` ignores remembered digests."""

    def __init__(self, files: Iterable[InputFile], rehash: bool) -> None:
        files = list(files)
        if not rehash:
            for file in files:
                file.recall_digest()
        unknown = [file for file in files if file.sha256 is None]
        self.files = sorted(unknown, key=lambda file: file.size, reverse=True)  # so that all threads end together
        self.size = sum(file.size for file in self.files)
        self._abandoned = threading.Event()

    def run(self, workers: int | None, progress: Progress) -> None:
        """Hash the files in `workers` threads, and set each one's `sha256`."""

        def hash_file(file: InputFile, advance: Advance) -> None:
            def advance_unless_abandoned(count: int) -> None:
                if self._abandoned.is_set():
                    raise Cancelled
                advance(count)

            file.hash(advance_unless_abandoned)

        progress.on_stage("hashing the inputs", self.size)
        in_parallel(hash_file, self.files, workers, progress)

    @contextmanager
    def in_background(self, workers: int | None, progress: Progress) -> Iterator[None]:
        """Hash while the block runs, and wait for the digests at its end. An error in the block stops the hashing."""
        with ThreadPoolExecutor(1) as pool:
            try:
                hashed = pool.submit(self.run, workers, progress)
                yield
                hashed.result()
            finally:
                self._abandoned.set()


def digests(files: dict[str, InputFile]) -> dict[str, str | None]:
    """Return each file's `sha256` by name, in the order of the names."""
    return {name: files[name].sha256 for name in sorted(files)}
