"""What `execute` needs of any operation: its inputs, its key, its plan and its manifest."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from peft_materialize.common.files.digests import InputFile, LocalFile, digest_of
from peft_materialize.common.files.hashing import Hashing
from peft_materialize.common.findings import Finding
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.common.progress import Progress
from peft_materialize.common.version import FINDINGS_REVISION, MERGE_REVISION, __version__
from peft_materialize.merge.compute.kernels.kernel import Kernel
from peft_materialize.merge.compute.plan import Plan
from peft_materialize.merge.inputs.base import Base
from peft_materialize.merge.manifest import FileRecord, Manifest, MergeManifest, TensorRecord, key_of
from peft_materialize.merge.migrations import is_of_same_command, is_older

from .audits.rounding import share_if_lost

if TYPE_CHECKING:
    from peft_materialize.merge.compute.kernels.measure import Measure

_LARGE = 1 << 29


class Operation(ABC):
    """Opening one only finds its files. It is planned on first use, since a hit needs no plan."""

    files: list[InputFile]
    labels: list[str]  # of its inputs, the base first

    def __init__(self, recipe: Recipe, progress: Progress, base: Base | None) -> None:
        """`base` is the model folder whose tensor names the output has."""
        self.recipe, self.progress = recipe.for_base(bool(base and (base.quantization or base.on_load))), progress
        self.kernel = Kernel(recipe.device, self.recipe.rounding)
        self.template = base
        self._ready: Plan | None = None
        self._hashed = False

    @property
    @abstractmethod
    def contents(self) -> dict[str, Any]:
        """All that decides the output, but for the release. The inputs must have been hashed."""

    @property
    @abstractmethod
    def float_plan(self) -> Plan:
        """The output before `--quantize`. Made once."""

    @abstractmethod
    def describe(self) -> Manifest:
        """A manifest with the fields that are this operation's own."""

    def ready_float_plan(self) -> Plan:
        """The same with all its edits, for which an engine may have to do its work first."""
        return self.float_plan

    @functools.cached_property
    def plan(self) -> Plan:
        """What is written. Most refusals come from here, before anything is."""
        return self._quantized(self.float_plan)

    def ready_plan(self) -> Plan:
        if self._ready is None:
            floats = self.ready_float_plan()
            self._ready = self.plan if floats is self.float_plan else self._quantized(floats)
        return self._ready

    def _quantized(self, floats: Plan) -> Plan:
        from .quantize.step import quantize_plan

        return quantize_plan(floats, self.template, self.recipe.quantize, self.recipe.trust_remote_code)

    @property
    def findings(self) -> list[Finding]:
        """All that is known before anything is computed."""
        return list(self.plan.findings)

    @property
    def _unkeyed_digest(self) -> str:
        """The digest of all outside the key that findings depend on."""
        return digest_of([FINDINGS_REVISION, msgspec.to_builtins(self.unkeyed_facts())])

    def unkeyed_facts(self) -> Any:
        return None

    def recheck(self, existing: Manifest) -> Manifest:
        """For a result that is already there: give the refusals and findings that planning it now would."""
        is_current = not is_older(existing) and existing.evidence == self._unkeyed_digest
        return existing if is_current else existing.with_findings(self.findings)

    def corrects(self, existing: Manifest) -> bool:
        """Whether it is what an older release made of this very command, and we now make something else."""
        if existing.contents != self.contents:
            return is_of_same_command(existing, self.contents)
        # Its rounding may have lost what ours keeps.
        return is_older(existing) and self.recipe.rounding == "auto" and share_if_lost(existing) is not None

    @property
    def key(self) -> str:
        return key_of(self.contents)

    @property
    def paths(self) -> list[Path]:
        """Every local input, and what it links to."""
        paths = [file.path for file in self.files if isinstance(file, LocalFile)]
        return paths + [path.resolve() for path in paths]

    def is_slow_to_hash(self) -> bool:
        """As when the base is seen for the first time."""
        return not self._hashed and Hashing(self.files, self.recipe.rehash).size >= _LARGE

    def hash_inputs(self) -> None:
        if self._hashed:
            return
        hashing = Hashing(self.files, self.recipe.rehash)
        with hashing.in_background(self.recipe.workers, self.progress):
            if hashing.size >= _LARGE:  # an unseen base: plan meanwhile, so that a refusal does not wait for it
                _ = self.plan
        self._hashed = True

    @contextmanager
    def hashing_meanwhile(self) -> Iterator[None]:
        """Where the key is not needed first. An unseen base is then read from the disk once, and not twice."""
        with Hashing(() if self._hashed else self.files, self.recipe.rehash).in_background(
            self.recipe.workers, Progress()
        ):
            yield
        self._hashed = True

    def manifest(self, files: dict[str, FileRecord], measures: dict[str, Measure]) -> Manifest:
        import importlib.metadata  # slow to import, and a hit builds no manifest

        libraries = {name: importlib.metadata.version(name) for name in ("torch", "transformers", "peft")}
        manifest = replace(
            self.describe(),
            dtype=self.plan.main_dtype,
            delta_kept=_share(sum(m.kept for m in measures.values()), sum(m.delta for m in measures.values())),
            key=self.key,
            merge_revision=MERGE_REVISION,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            engine=self.plan.engine,
            kernel=self.kernel.name_for(self.ready_plan().tensors.values()),
            versions={"peft-materialize": __version__} | libraries,
            param_count=self.plan.param_count,
            findings=self.findings,
            findings_revision=FINDINGS_REVISION,
            evidence=self._unkeyed_digest,
            contents=self.contents,
            files=dict(sorted(files.items())),
            tensors={name: _tensor_record(measures[name]) for name in self.plan.tensors if name in measures},
        )
        return replace(manifest, tensors_merged=len(measures)) if isinstance(manifest, MergeManifest) else manifest


def _tensor_record(measure: Measure) -> TensorRecord:
    size = _share(math.sqrt(measure.delta), math.sqrt(measure.base))
    return TensorRecord(_share(measure.kept, measure.delta), size, measure.rounding or msgspec.UNSET)


def _share(part: float, whole: float) -> float | None:
    return float(f"{part / whole:.6g}") if whole > 0 else None
