"""The main operation: adapters applied to a base."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from msgspec import UNSET

from peft_materialize.common.errors import NotStreamable
from peft_materialize.common.findings import Finding
from peft_materialize.common.locations.side_files import side_object
from peft_materialize.common.progress import Progress
from peft_materialize.formats.architecture.layout import is_multimodal
from peft_materialize.merge.compute.plan import Plan
from peft_materialize.merge.inputs.adapters.reading import read_config
from peft_materialize.merge.inputs.adapters.record import read_trainer_record
from peft_materialize.merge.inputs.base import CONFIG
from peft_materialize.merge.inputs.roles import ScannedFile
from peft_materialize.merge.manifest import AdapterRecord, Manifest, MergeManifest

from .operation import Operation
from .resolve import Inputs
from .spec import AdapterSpec

if TYPE_CHECKING:
    from peft_materialize.merge.inputs.adapters.binding import Binding

    from .adapter_plan import AdapterPlanner
    from .combine_plan import CombinePlanner


class AdapterMerge(Operation):
    """Adapters applied to a base in order, or combined. The planners are imported on use, since a hit needs none."""

    spec: AdapterSpec
    _planner: AdapterPlanner | CombinePlanner

    def __init__(self, inputs: Inputs, progress: Progress) -> None:
        recipe = dataclasses.replace(inputs.recipe, rounding=inputs.spec.options.rounding)
        super().__init__(inputs.spec, recipe, progress, inputs.base)
        self.inputs = inputs
        self.labels = [inputs.base.label, *(checkpoint.label for checkpoint in inputs.adapters)]

    def plan_floats(self) -> Plan:
        from .adapter_plan import AdapterPlanner
        from .combine_plan import CombinePlanner

        kind = CombinePlanner if self.spec.options.combine else AdapterPlanner
        self._planner = kind(self.spec, self.progress)
        self._refuse_what_the_options_forbid()
        return self._planner.plan

    def complete_floats(self, plan: Plan) -> Plan:
        return self._planner.ready_plan()

    @property
    def bindings(self) -> list[Binding]:
        """Each adapter, matched to the model's parameters."""
        self.make_plan()
        return self._planner.bindings

    def _refuse_what_the_options_forbid(self) -> None:
        """These options cannot change the plan. They only decide whether it may be carried out."""
        from .audits.adapters import refuse_other_rank, refuse_partial

        for binding in self._planner.bindings:
            refuse_other_rank(binding, self.recipe.lora_r)
            if not self.recipe.allow_partial:
                refuse_partial(binding)
        if self.recipe.engine == "stream" and self._planner.why_not_streamed:
            raise NotStreamable(self._planner.why_not_streamed)

    def input_findings(self) -> list[Finding]:
        return list(self.inputs.findings)

    def evidence(self) -> Any:
        from .audits.stages import reference_copy

        checkpoints = self.inputs.adapters
        return {
            "records": [checkpoint.run.record for checkpoint in checkpoints],
            "references": [reference_copy(checkpoint) for checkpoint in checkpoints[1:]],
            "expected": self.inputs.expected,
            "lora_r": self.recipe.lora_r,
            "allow_partial": self.recipe.allow_partial,
        }

    def audit_against_evidence(self) -> list[Finding]:
        from .audits import parameters, stages
        from .audits.adapters import unsaved_head

        checkpoints = self.inputs.adapters
        findings = []
        for checkpoint, binding in zip(checkpoints, self.bindings, strict=True):
            findings += unsaved_head(binding, self.inputs.base, checkpoint.run.architecture)
        config = side_object(self.float_plan.side_files, CONFIG)
        is_recorded = checkpoints[-1].run.record is not None
        findings += parameters.unmet_settings(self.inputs.expected, is_recorded, config)
        if not self.spec.options.combine:
            findings += stages.repeated_stages(checkpoints, self.bindings, self.spec.options.scale)
        return [*findings, *self._audit_against_records()]

    def _audit_against_records(self) -> Iterator[Finding]:
        if not any(checkpoint.run.record for checkpoint in self.inputs.adapters):
            return
        from .record.tokenizer import check_tokenizer
        from .record.weights import check_fingerprints

        yield from check_fingerprints(self.inputs, self.bindings, self.progress)
        layout = self.bindings[-1].layout
        record = self.inputs.adapters[-1].run.record
        embedding = layout.shapes.get(f"{layout.input_embedding}.weight")
        if record and embedding:
            trusts_code = self.recipe.trust_remote_code
            yield from check_tokenizer(read_trainer_record(record), self.plan.side_files, embedding[0], trusts_code)

    def joined_findings(self, of_plan: list[Finding]) -> list[Finding]:
        """An adapter that already holds an earlier one was trained on the plain base, which needs no second finding."""
        findings = super().joined_findings(of_plan)
        if any(item.code == "applied-twice" for item in findings):
            return [item for item in findings if item.code != "trained-apart"]
        return findings

    def scanned_files(self) -> list[list[ScannedFile]]:
        return [checkpoint.files for checkpoint in self.inputs.adapters]

    def why_older_merge_differs(self, stored: Manifest) -> str | None:
        if not isinstance(stored, MergeManifest):
            return None
        for adapter, record in zip(self.spec.adapters, stored.adapters, strict=False):
            # Its key lacked --adapter-name. The last part of its path has that name, if the flag was given.
            names = {path.rpartition("/")[2] for path in (adapter.label, record.path)}
            if adapter.adapter_name and len(names) > 1:
                return f"it may be of another named adapter than {adapter.label}"
            if read_config(adapter).get("grouped_experts") and "regrouped_experts" not in stored.contents.get(
                "run", {}
            ):
                return "it did not know Unsloth's layout of experts"
        return None

    def describe(self) -> MergeManifest:
        base = self.inputs.base
        checkpoints = self.inputs.adapters
        config = self.bindings[-1].config
        effective = dataclasses.replace(self.recipe, base_quantization=self.spec.options.base_quantization)
        return MergeManifest(
            base_model=base.label,
            adapter=checkpoints[0].label,
            adapter_sha256=checkpoints[0].adapter.weights.sha256,
            container=f"full_{config.get('model_type')}" if is_multimodal(config) else "causal_lm",
            base_commit=base.location.commit,
            adapters=[AdapterRecord(checkpoint.label, checkpoint.commit) for checkpoint in checkpoints],
            options=self.recipe.recorded_options() | effective.recorded_options(),
            layers_merged=len({module for binding in self.bindings for module in binding.adapted_modules}),
            left_out=[key for binding in self.bindings for key in binding.adapter.left_out],
            missing_layers=[name for binding in self.bindings for name in binding.missing],
            dequantized=True if base.quantization and not self.plan.as_floats else UNSET,
        )
