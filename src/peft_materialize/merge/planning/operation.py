"""An operation is a spec, with what the pipeline needs around it: its key, its plan, its findings and its manifest."""

from __future__ import annotations

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from peft_materialize.common.files.contents import contents_of, files_in
from peft_materialize.common.files.digests import LocalFile, digest_of, sha256_of
from peft_materialize.common.files.hashing import Hashing
from peft_materialize.common.findings import Finding
from peft_materialize.common.locations.location import Subfolder
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.common.progress import Progress
from peft_materialize.common.version import FINDINGS_REVISION, MERGE_REVISION, __version__
from peft_materialize.merge.compute.kernels.kernel import Kernel
from peft_materialize.merge.compute.kernels.thresholds import summarize
from peft_materialize.merge.compute.plan import Plan
from peft_materialize.merge.inputs.base import Base
from peft_materialize.merge.inputs.model_files import read_cards
from peft_materialize.merge.inputs.roles import ScannedFile
from peft_materialize.merge.manifest import SPEC_VERSION, FileRecord, Manifest, MergeManifest, TensorRecord, key_of

from .spec import Spec, key_contents

if TYPE_CHECKING:
    from peft_materialize.merge.compute.kernels.measure import Measure

_SLOW_TO_HASH = 1 << 29  # bytes


class Operation(ABC):
    """A merge or a blend whose inputs have been found. Nothing is planned until `make_plan`, since a hit needs no plan.

    There are two kinds of findings. Those about the inputs are worked out on every run. Those about the plan are
    stored in the manifest, and a hit takes them from there for as long as the `evidence` is the same.

    A plan has two steps, which give four forms. A subclass writes `plan_floats`, and `complete_floats` if needed.

                            names, shapes and findings      with every edit, ready to write
        before --quantize   `float_plan`                    `ready_float_plan()`
        after it            `plan`                          `ready_plan()`

    The two columns differ only for the transformers engine, which must merge the whole model to know its edits.
    """

    labels: list[str]  # of its inputs, the base first

    def __init__(self, spec: Spec, recipe: Recipe, progress: Progress, main_input: Base | None) -> None:
        """`main_input` is the model whose tensor names the output has."""
        self.spec = spec
        self.recipe = recipe
        self.progress = progress
        self.main_input = main_input
        self.kernel = Kernel(spec.how.device, spec.options.rounding)
        self.files = list(dict.fromkeys(files_in(spec)))
        self._planning = threading.RLock()
        self._float_plan: Plan | None = None
        self._plan: Plan | None = None
        self._ready_plan: Plan | None = None
        self._plan_findings: list[Finding] | None = None
        self._is_hashed = False

    @abstractmethod
    def plan_floats(self) -> Plan:
        """Plan the output before `--quantize`, from the spec alone. This is called once."""

    def complete_floats(self, plan: Plan) -> Plan:
        """Return that plan with all its edits, for which an engine may have to do its work first."""
        return plan

    @abstractmethod
    def describe(self) -> Manifest:
        """Return a manifest with the fields that are this operation's own."""

    def input_findings(self) -> list[Finding]:
        """Return the findings that need no plan."""
        return []

    def evidence(self) -> Any:
        """Return all outside the spec that `audit_against_evidence` reads, as `contents_of` takes it."""
        return None

    def audit_against_evidence(self) -> list[Finding]:
        """Check the plan against what cannot change it, such as the trainer's record."""
        return []

    def card_folders(self) -> list[Subfolder]:
        """List the folders whose card and licence travel with the output. A later one's file wins."""
        return [Subfolder(self.main_input.location)] if self.main_input else []

    def scanned_files(self) -> list[list[ScannedFile]]:
        """Return the files of each checkpoint, with their roles."""
        return []

    def why_older_merge_differs(self, stored: Manifest) -> str | None:
        """Name a fault of an older release that a stored merge has, and that its key and its side files do not show."""
        return None

    def make_plan(self) -> Plan:
        """Plan the output, once. Most refusals come from here, before anything is written."""
        with self._planning:
            if self._plan is None:
                self._float_plan = self.plan_floats()
                self._plan = self._quantized(self._float_plan)
            return self._plan

    @property
    def plan(self) -> Plan:
        """The result of `make_plan`."""
        return self.make_plan()

    @property
    def float_plan(self) -> Plan:
        """The plan before `--quantize`."""
        self.make_plan()
        assert self._float_plan is not None
        return self._float_plan

    def ready_float_plan(self) -> Plan:
        """Return the plan before `--quantize`, with all its edits."""
        return self.complete_floats(self.float_plan)

    def ready_plan(self) -> Plan:
        """Return the plan with all its edits, ready to be written."""
        with self._planning:
            if self._ready_plan is None:
                floats = self.ready_float_plan()
                self._ready_plan = self.plan if floats is self.float_plan else self._quantized(floats)
            return self._ready_plan

    def _quantized(self, floats: Plan) -> Plan:
        from .quantize.step import quantize_plan

        return quantize_plan(floats, self.main_input, self.spec.options.quantize, self.spec.how.trust_remote_code)

    def audit_plan(self) -> list[Finding]:
        """Plan the output, and return the findings about that plan."""
        if self._plan_findings is None:
            self._plan_findings = [*self.make_plan().findings, *self.audit_against_evidence()]
        return self._plan_findings

    @property
    def findings(self) -> list[Finding]:
        """All that is known before anything is computed."""
        return self.joined_findings(self.audit_plan())

    def joined_findings(self, of_plan: list[Finding]) -> list[Finding]:
        """Return the findings about the inputs, and those given about the plan."""
        return [*self.input_findings(), *of_plan]

    def recheck(self, stored: Manifest) -> Manifest:
        """Give a result that is already there the findings, and the refusals, that making it now would."""
        is_current = stored.spec_version == SPEC_VERSION and stored.evidence == self._evidence_digest()
        return stored.with_findings(self.joined_findings(stored.plan_findings if is_current else self.audit_plan()))

    def _evidence_digest(self) -> str:
        evidence = self.evidence()
        for file in files_in(evidence):
            file.recall_digest()
            sha256_of(file)
        return digest_of([FINDINGS_REVISION, contents_of(evidence)])

    def cards(self) -> dict[str, bytes]:
        """Read the model card and the licence."""
        return {name: text for folder in self.card_folders() for name, text in read_cards(folder).items()}

    @property
    def contents(self) -> dict[str, Any]:
        """The spec as plain JSON. The inputs must have been hashed."""
        return key_contents(self.spec)

    @property
    def key(self) -> str:
        """The digest of `contents`. Equal keys give equal bytes."""
        return key_of(self.contents)

    @property
    def paths(self) -> list[Path]:
        """Every local input, and what it links to."""
        paths = [file.path for file in self.files if isinstance(file, LocalFile)]
        return paths + [path.resolve() for path in paths]

    def is_slow_to_hash(self) -> bool:
        """Return whether much is still to be hashed, as when the base is seen for the first time."""
        return not self._is_hashed and Hashing(self.files, self.recipe.rehash).size >= _SLOW_TO_HASH

    def hash_inputs(self) -> None:
        """Hash the inputs. While an unseen base is read, the plan is made, so that a refusal does not wait for it."""
        if self._is_hashed:
            return
        hashing = Hashing(self.files, self.recipe.rehash)
        with hashing.in_background(self.recipe.workers, self.progress):
            if hashing.size >= _SLOW_TO_HASH:
                self.audit_plan()
        self._is_hashed = True

    @contextmanager
    def hashing_meanwhile(self) -> Iterator[None]:
        """Hash the inputs while the block writes the output. An unseen base is then read from the disk only once."""
        hashing = Hashing(() if self._is_hashed else self.files, self.recipe.rehash)
        with hashing.in_background(self.recipe.workers, Progress()):
            yield
        self._is_hashed = True

    def manifest(self, files: dict[str, FileRecord], measures: dict[str, Measure]) -> Manifest:
        """Return the manifest of the output, from its files and from what writing each changed tensor measured."""
        import importlib.metadata  # slow to import, and a hit builds no manifest

        plan = self.make_plan()
        libraries = {name: importlib.metadata.version(name) for name in ("torch", "transformers", "peft")}
        totals = summarize(measures.values())
        manifest = replace(
            self.describe(),
            dtype=plan.main_dtype,
            delta_kept=totals.delta_kept,
            rounding_noise=totals.rounding_noise or msgspec.UNSET,
            key=self.key,
            merge_revision=MERGE_REVISION,
            spec_version=SPEC_VERSION,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            engine=plan.engine,
            kernel=self.kernel.name_for(self.ready_plan().tensors.values()),
            versions={"peft-materialize": __version__} | libraries,
            param_count=plan.param_count,
            findings=self.findings,
            plan_findings=self.audit_plan(),
            findings_revision=FINDINGS_REVISION,
            evidence=self._evidence_digest(),
            contents=self.contents,
            files=dict(sorted(files.items())),
            tensors={name: _tensor_record(measures[name]) for name in plan.tensors if name in measures},
        )
        if not isinstance(manifest, MergeManifest):
            return manifest
        used = [{file.name: str(file.role) for file in files if file.role.is_used} for files in self.scanned_files()]
        return replace(manifest, tensors_merged=len(measures), used_files=used)


def _tensor_record(measure: Measure) -> TensorRecord:
    relative_change = _share(math.sqrt(measure.delta), math.sqrt(measure.base))
    return TensorRecord(_share(measure.kept, measure.delta), relative_change, measure.rounding or msgspec.UNSET)


def _share(part: float, whole: float) -> float | None:
    """Return the ratio to six digits, or None if the whole is zero."""
    return float(f"{part / whole:.6g}") if whole > 0 else None
