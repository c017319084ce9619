"""Hashing many inputs at once."""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from peft_materialize.common.errors import Cancelled
from peft_materialize.common.progress import Advance, Progress, in_parallel

from .digests import InputFile


class Hashing:
    """The files whose digests are not known yet."""

    def __init__(self, files: Iterable[InputFile], rehash: bool) -> None:
        files = list(files)
        for file in [] if rehash else files:
            file.recall_digest()
        self.files = sorted((file for file in files if file.sha256 is None), key=lambda file: -file.size)
        self.size = sum(file.size for file in self.files)
        self._abandoned = threading.Event()

    def run(self, workers: int | None, progress: Progress) -> None:
        def hash_file(file: InputFile, advance: Advance) -> None:
            def step(count: int) -> None:
                if self._abandoned.is_set():
                    raise Cancelled
                advance(count)

            file.hash(step)

        progress.on_stage("hashing the inputs", self.size)
        in_parallel(hash_file, self.files, workers, progress)

    @contextmanager
    def in_background(self, workers: int | None, progress: Progress) -> Iterator[None]:
        with ThreadPoolExecutor(1) as pool:
            try:
                hashed = pool.submit(self.run, workers, progress)
                yield
                hashed.result()
            finally:
                self._abandoned.set()


def digests(files: dict[str, InputFile]) -> dict[str, str | None]:
    return {name: files[name].sha256 for name in sorted(files)}
