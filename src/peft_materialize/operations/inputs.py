"""The files of a merge, and the key that their contents give it."""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..adapters.files import AdapterFiles, find_weights, open_adapter
from ..adapters.reading import check_lora_flags, read_config
from ..checkpoints.base import Base, holds_model, open_base
from ..checkpoints.hub import locate
from ..checkpoints.location import LocalFolder
from ..errors import Cancelled, MaterializeError
from ..options.recipe import Recipe
from ..progress import Advance, Progress, in_parallel
from ..storage.digests import InputFile, LocalFile, digest_of
from ..version import MERGE_REVISION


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


@dataclass
class Inputs:
    base: Base
    adapters: list[AdapterFiles]
    recipe: Recipe

    @property
    def files(self) -> list[InputFile]:
        return [*self.base.files.values(), *(file for adapter in self.adapters for file in adapter.files.values())]

    @property
    def paths(self) -> list[Path]:
        """Every local file, and what it links to."""
        paths = [file.path for file in self.files if isinstance(file, LocalFile)]
        return paths + [path.resolve() for path in paths]

    def hashing(self) -> Hashing:
        return Hashing(self.files, self.recipe.rehash)

    @property
    def contents(self) -> dict[str, Any]:
        """All that decides the output, but for the release. The files must have been hashed."""
        return {
            "base": digests(self.base.files),
            "adapters": [digests(adapter.files) for adapter in self.adapters],
            "options": self.recipe.content_options(),
        }

    @property
    def key(self) -> str:
        return key_of(self.contents)


def key_of(contents: dict[str, Any]) -> str:
    return digest_of([contents, MERGE_REVISION])


def open_inputs(recipe: Recipe, progress: Progress) -> Inputs:
    _refuse_swapped(recipe)
    adapters = [open_adapter(text, recipe, progress) for text in recipe.adapter]
    check_lora_flags(adapters, recipe)
    if recipe.base is not None:
        return Inputs(_open_base(recipe.base, recipe, progress), adapters, recipe)
    config = read_config(adapters[0])
    if not config or not (named := config.get("base_model_name_or_path")):
        raise MaterializeError(f"{adapters[0].label} does not name its base", "pass --base")
    try:
        return Inputs(_open_base(named, recipe, progress), adapters, recipe)
    except Cancelled:
        raise
    except MaterializeError as error:
        raise type(error)(f"{error.message}\n  {config.base_note}", f"pass --base, or {error.hint}") from error


def _open_base(text: str, recipe: Recipe, progress: Progress) -> Base:
    # The transformers engine and remote code need whole files. An upload does not.
    by_range = bool(recipe.push_to or recipe.dry_run) and recipe.engine != "transformers"
    location = locate(text, recipe, progress, by_range)
    if not holds_model(location) and find_weights(location):
        raise MaterializeError(
            f"--base {location.label} is an adapter, not a model", "check that --base and --adapter are not swapped"
        )
    return open_base(location)


def _refuse_swapped(recipe: Recipe) -> None:
    if recipe.hub_only or recipe.base is None:
        return
    base, adapter = (LocalFolder(Path(text).absolute()) for text in (recipe.base, recipe.adapter[0]))
    if find_weights(base) and not holds_model(base) and holds_model(adapter) and not find_weights(adapter):
        raise MaterializeError(
            f"--base and --adapter are swapped: {base.label} is the adapter", "give them the other way round"
        )
