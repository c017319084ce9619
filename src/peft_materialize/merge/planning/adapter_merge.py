"""The main operation: adapters applied to a base, in order."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

from msgspec import UNSET

from peft_materialize.common.files.digests import sha256_of
from peft_materialize.common.files.hashing import digests
from peft_materialize.common.findings import Finding
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.common.progress import Progress
from peft_materialize.formats.architecture.layout import is_multimodal
from peft_materialize.merge.compute.plan import Plan
from peft_materialize.merge.inputs.adapters.files import AdapterFiles
from peft_materialize.merge.inputs.adapters.record import read_trainer_record
from peft_materialize.merge.inputs.base import Base
from peft_materialize.merge.manifest import AdapterRecord, Manifest, MergeManifest
from peft_materialize.merge.migrations import has_other_side_files, is_of_same_command

from .inputs import open_inputs
from .operation import Operation

if TYPE_CHECKING:
    from peft_materialize.merge.inputs.adapters.binding import Binding

    from .adapter_plan import AdapterPlanner
    from .combine_plan import CombinePlanner


class AdapterMerge(Operation):
    def __init__(self, recipe: Recipe, progress: Progress) -> None:
        self.inputs = open_inputs(recipe, progress)
        super().__init__(self.inputs.recipe, progress, self.inputs.base)
        parts: list[Base | AdapterFiles] = [self.inputs.base, *self.inputs.adapters]
        self.files = [file for part in parts for file in part.files.values()]
        self.files += self.inputs.run.files
        self.labels = [part.label for part in parts]

    @property
    def _effective_recipe(self) -> Recipe:
        """Whether a flag or the checkpoint gave the quantization, the output is the same."""
        on_load = self.inputs.run.on_load
        return dataclasses.replace(self.recipe, base_quantization=on_load.kind if on_load else None)

    @property
    def contents(self) -> dict[str, Any]:
        base, run = self.inputs.base, self.inputs.run
        return {
            "base": digests(base.files),
            "adapters": [digests(adapter.files) for adapter in self.inputs.adapters],
            "options": self._effective_recipe.content_options(),
        } | ({"run": of_run} if (of_run := run.contents(base)) else {})

    @functools.cached_property
    def _planner(self) -> AdapterPlanner | CombinePlanner:
        from .adapter_plan import AdapterPlanner
        from .combine_plan import CombinePlanner

        return (CombinePlanner if self.recipe.combine else AdapterPlanner)(self.inputs, self.progress)

    @property
    def float_plan(self) -> Plan:
        return self._planner.plan

    @property
    def bindings(self) -> list[Binding]:
        return self._planner.bindings

    def ready_float_plan(self) -> Plan:
        return self._planner.ready_plan()

    @property
    def findings(self) -> list[Finding]:
        planned = super().findings
        is_explained = any(one.code == "applied-twice" for one in planned)
        return planned + [one for one in self._record_findings if not (is_explained and one.code == "trained-apart")]

    @functools.cached_property
    def _record_findings(self) -> list[Finding]:
        if not any(adapter.run.record for adapter in self.inputs.adapters):
            return []
        from .record.tokenizer import check_tokenizer
        from .record.weights import check_fingerprints

        findings = list(check_fingerprints(self.inputs, self.bindings, self.progress))
        layout, record = self.bindings[-1].layout, self.inputs.adapters[-1].run.record
        if record and (shape := layout.shapes.get(f"{layout.input_embedding}.weight")):
            files, trusts_code = self.plan.side_files, self.recipe.trust_remote_code
            findings += check_tokenizer(read_trainer_record(record), files, shape[0], trusts_code)
        return findings

    def recheck(self, existing: Manifest) -> Manifest:
        was_partial = isinstance(existing, MergeManifest) and existing.missing_layers
        if self.recipe.lora_r or (was_partial and not self.recipe.allow_partial):
            _ = self.plan
        return super().recheck(existing)

    def unkeyed_facts(self) -> Any:
        records = [adapter.run.record and sha256_of(adapter.run.record) for adapter in self.inputs.adapters]
        return [self.inputs.run.findings, self.inputs.run.expected, self.inputs.run.expected_is_recorded, records]

    def corrects(self, existing: Manifest) -> bool:
        if super().corrects(existing):
            return True
        if existing.contents == self.contents:
            return has_other_side_files(existing, self._rewritten_side_files)
        names_same_base = isinstance(existing, MergeManifest) and existing.base_model == self.labels[0]
        return self.inputs.base_was_chosen and names_same_base and is_of_same_command(existing, self.contents, True)

    def _rewritten_side_files(self) -> dict[str, str]:
        return {name: sha256_of(file) for name, file in self.plan.side_files.items() if file not in self.files}

    def describe(self) -> MergeManifest:
        base, adapters, config = self.inputs.base, self.inputs.adapters, self.bindings[-1].config
        return MergeManifest(
            base_model=base.label,
            adapter=adapters[0].label,
            adapter_sha256=adapters[0].weights.sha256,
            container=f"full_{config.get('model_type')}" if is_multimodal(config) else "causal_lm",
            base_commit=base.location.commit,
            adapters=[AdapterRecord(adapter.label, adapter.commit) for adapter in adapters],
            options=self.recipe.recorded_options() | self._effective_recipe.recorded_options(),
            layers_merged=len({module for binding in self.bindings for module in binding.adapted_modules}),
            left_out=[key for binding in self.bindings for key in binding.adapter.left_out],
            missing_layers=[name for binding in self.bindings for name in binding.missing],
            dequantized=bool(base.quantization and not self.plan.as_floats) or UNSET,
        )
