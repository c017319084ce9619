"""Plans `--combine`: each adapter is planned against the base alone, and their changes are then joined."""

import dataclasses
import threading
from collections.abc import Sequence

from msgspec import structs

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.locations.side_files import side_object
from peft_materialize.common.progress import Progress
from peft_materialize.formats.architecture.configs import untied
from peft_materialize.formats.tensors.dtypes import FLOATS
from peft_materialize.merge.compute.edits import Branch, Combine, LowRank
from peft_materialize.merge.compute.plan import Change, Plan, PlannedTensor
from peft_materialize.merge.inputs.base import CONFIG

from .adapter_plan import AdapterPlanner
from .audits.vocabulary import lost_tokens
from .model_input.special_tokens import with_usable_special_tokens
from .side_files import plan_side_files
from .spec import AdapterSpec

_HINT = "combine checkpoints that have the same vocabulary and head, or leave --combine out to apply them in order"


class CombinePlanner:
    """Has the interface of `AdapterPlanner`."""

    def __init__(self, spec: AdapterSpec, progress: Progress) -> None:
        if spec.run.moved_base and len(spec.adapters) > 1:
            raise MaterializeError(
                f"{spec.adapters[0].label} has a base of its own, so the adapters share none",
                "merge each one, and join the outputs with materialize blend",
            )
        self._spec = spec
        self._lock = threading.Lock()
        self._planners = [AdapterPlanner(spec.of_stages(index), progress) for index in range(len(spec.adapters))]
        self.bindings = [planner.bindings[0] for planner in self._planners]
        self.why_not_streamed = next(filter(None, (planner.why_not_streamed for planner in self._planners)), None)
        plans = [planner.plan for planner in self._planners]
        side_files, _ = plan_side_files(spec)
        side_files[CONFIG] = self._plan_with_config(plans).side_files[CONFIG]
        side_files, _ = with_usable_special_tokens(side_files, spec.base.side_files, side_object(side_files, CONFIG))
        findings = dict.fromkeys(item for plan in plans for item in plan.findings)
        is_streamed = all(plan.engine == "stream" for plan in plans)
        self.plan = Plan(
            self._joined_tensors(plans),
            side_files,
            engine="stream" if is_streamed else "transformers",
            changed=frozenset().union(*(plan.changed for plan in plans)),
            findings=(*findings, *lost_tokens(spec.adapters)),
        )
        self._ready = self.plan if is_streamed else None

    def ready_plan(self) -> Plan:
        """Return the plan with all its edits."""
        with self._lock:
            if self._ready is None:
                plans = [planner.ready_plan() for planner in self._planners]
                self._ready = dataclasses.replace(self.plan, tensors=self._joined_tensors(plans))
            return self._ready

    def _plan_with_config(self, plans: list[Plan]) -> Plan:
        """The configs may differ in the tie alone. If one adapter has untied the head, the output has it untied."""
        first, *others = [untied(side_object(plan.side_files, CONFIG)) for plan in plans]
        for config, adapter in zip(others, self._spec.adapters[1:], strict=True):
            differing = sorted(key for key in config.keys() | first.keys() if config.get(key) != first.get(key))
            if differing:
                labels = f"{self._spec.adapters[0].label} and {adapter.label}"
                raise MaterializeError(f"{labels} give models that differ in {differing[0]}", _HINT)
        return max(plans, key=lambda plan: len(plan.tensors))

    def _joined_tensors(self, plans: Sequence[Plan]) -> dict[str, PlannedTensor]:
        tensors = {}
        for name in dict.fromkeys(name for plan in plans for name in plan.tensors):
            versions = [self._version(name, plan, index) for index, plan in enumerate(plans)]
            tensors[name] = self._joined(name, versions)
        return tensors

    def _version(self, name: str, plan: Plan, index: int) -> PlannedTensor:
        """Return one adapter's tensor. Where another adapter has untied the head, this one's head is its embedding."""
        if name in plan.tensors:
            return plan.tensors[name]
        binding = self.bindings[index]
        placement = binding.layout.published.get(name)
        for tied in binding.layout.tied_with(placement.parameter if placement else name):
            for stored in binding.layout.stored_as.get(tied, []):
                return plan.tensors[stored]
        raise MaterializeError(f"{binding.adapter.files.label} gives a model without {name}", _HINT)

    def _joined(self, name: str, versions: list[PlannedTensor]) -> PlannedTensor:
        options = self._spec.options
        seeds = {version.seed for version in versions}
        tensor = structs.replace(versions[-1], name=name, seed=seeds.pop() if len(seeds) == 1 else "")
        changes = {index: version.changes[0] for index, version in enumerate(versions) if version.changes}
        if not changes or tensor.dtype not in FLOATS:  # a counter of a saved module is the last adapter's
            return tensor
        branches = tuple(Branch(index, change.edits, options.scale[index]) for index, change in changes.items())
        old_rows = next(iter(changes.values())).old_rows
        edits = [(edit, branch.weight) for branch in branches for edit in branch.edits]
        products = [(edit, weight) for edit, weight in edits if isinstance(edit, LowRank)]
        if options.combine == "mean" and old_rows is None and len(products) == len(edits):
            # A mean of LoRAs is a sum of LoRAs, which is as fast as any merge.
            scaled = (structs.replace(edit, scale=edit.scale * weight / len(versions)) for edit, weight in products)
            return structs.replace(tensor, changes=(Change(tuple(scaled)),))
        density = options.density or 1.0
        combined = Combine(str(options.combine), branches, len(versions), density, tensor.seed or name, old_rows)
        return structs.replace(tensor, changes=(Change((combined,), old_rows=old_rows),))
