"""A model that is already written and checked, as an operation that only copies it to a target."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from peft_materialize.common.files.digests import InputFile, LocalFile
from peft_materialize.common.options.recipe import HowToRun, MergeOptions, Recipe
from peft_materialize.common.progress import Progress
from peft_materialize.merge.compute.plan import Plan
from peft_materialize.merge.manifest import SPEC_VERSION, FileRecord, Manifest

from .operation import Operation

if TYPE_CHECKING:
    from peft_materialize.merge.compute.kernels.measure import Measure


@dataclass(frozen=True)
class _NothingToMerge:
    options: MergeOptions
    how: HowToRun = field(default_factory=HowToRun)


class FinishedModel(Operation):
    """The files that a manifest lists, with a few more such as a model card. The manifest's key is its identity."""

    def __init__(
        self, source: Path | None, extra: Mapping[str, bytes], manifest: Manifest, recipe: Recipe, progress: Progress
    ) -> None:
        """`source` holds the files. It may be None for a look-up, which reads none of them."""
        super().__init__(_NothingToMerge(recipe.merge_options()), recipe, progress, None)
        self.extra = dict(extra)
        self.labels = [getattr(manifest, "base_model", ""), getattr(manifest, "adapter", "")]
        self._source = source
        self._manifest = manifest

    @property
    def key(self) -> str:
        return self._manifest.key

    @property
    def paths(self) -> list[Path]:
        return [self._source] if self._source else []

    def plan_floats(self) -> Plan:
        assert self._source is not None
        files: dict[str, InputFile | bytes] = {}
        for name, record in self._manifest.files.items():
            if name not in self.extra:
                file = LocalFile(self._source / name)
                file.sha256 = record.sha256  # the writer refuses a copy that has another digest
                files[name] = file
        return Plan({}, files | self.extra, findings=tuple(self._manifest.findings))

    def describe(self) -> Manifest:
        return self._manifest

    def recheck(self, stored: Manifest) -> Manifest:
        return stored

    def manifest(self, files: dict[str, FileRecord], measures: dict[str, Measure]) -> Manifest:
        return replace(self._manifest, spec_version=SPEC_VERSION, files=dict(sorted(files.items())))
