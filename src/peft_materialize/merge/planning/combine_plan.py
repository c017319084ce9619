"""Planning `--combine`: each adapter is planned against the base alone, and their changes are then joined."""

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

from .adapter_plan import AdapterPlanner, merged_side_files
from .audits.vocabulary import lost_tokens
from .inputs import Inputs

_HINT = "combine checkpoints that have the same vocabulary and head, or leave --combine out to apply them in order"


class CombinePlanner:
    def __init__(self, inputs: Inputs, progress: Progress) -> None:
        if inputs.base.is_moved and len(inputs.adapters) > 1:
            raise MaterializeError(
                f"{inputs.adapters[0].label} has a base of its own, so the adapters share none",
                "merge each one, and join the outputs with materialize blend",
            )
        self._inputs, self._lock = inputs, threading.Lock()
        alone = dataclasses.replace(inputs.recipe, scale=(1.0,))
        self._planners = [
            AdapterPlanner(dataclasses.replace(inputs, adapters=[adapter], recipe=alone), progress)
            for adapter in inputs.adapters
        ]
        self.bindings = [planner.bindings[0] for planner in self._planners]
        plans = [planner.plan for planner in self._planners]
        config = self._config_holder(plans).side_files[CONFIG]
        self.plan = Plan(
            self._tensors(plans),
            merged_side_files(inputs) | {CONFIG: config},
            "stream" if all(plan.engine == "stream" for plan in plans) else "transformers",
            frozenset().union(*(plan.changed for plan in plans)),
            (*dict.fromkeys(one for plan in plans for one in plan.findings), *lost_tokens(inputs.adapters)),
        )
        self._ready = self.plan if self.plan.engine == "stream" else None

    def ready_plan(self) -> Plan:
        with self._lock:
            self._ready = self._ready or dataclasses.replace(
                self.plan, tensors=self._tensors([planner.ready_plan() for planner in self._planners])
            )
            return self._ready

    def _config_holder(self, plans: list[Plan]) -> Plan:
        """The configs may differ in the tie alone. If one adapter has untied the head, the output has it untied."""
        configs = [untied(side_object(plan.side_files, CONFIG)) for plan in plans]
        for config, adapter in zip(configs, self._inputs.adapters, strict=True):
            if keys := sorted(
                key for key in config.keys() | configs[0].keys() if config.get(key) != configs[0].get(key)
            ):
                first = self._inputs.adapters[0].label
                raise MaterializeError(f"{first} and {adapter.label} give models that differ in {keys[0]}", _HINT)
        return max(plans, key=lambda plan: len(plan.tensors))

    def _tensors(self, plans: Sequence[Plan]) -> dict[str, PlannedTensor]:
        names = dict.fromkeys(name for plan in plans for name in plan.tensors)
        return {
            name: self._joined(name, [self._version(name, plan, index) for index, plan in enumerate(plans)])
            for name in names
        }

    def _version(self, name: str, plan: Plan, index: int) -> PlannedTensor:
        """Where another adapter has untied the head, this one's head is its embedding."""
        if name in plan.tensors:
            return plan.tensors[name]
        binding = self.bindings[index]
        placement = binding.layout.published.get(name)
        for tied in binding.layout.tied_with(placement.parameter if placement else name):
            for stored in binding.layout.stored_as.get(tied, []):
                return plan.tensors[stored]
        raise MaterializeError(f"{binding.adapter.files.label} gives a model without {name}", _HINT)

    def _joined(self, name: str, versions: list[PlannedTensor]) -> PlannedTensor:
        recipe = self._inputs.recipe
        seeds = {version.seed for version in versions}
        tensor = structs.replace(versions[-1], name=name, seed=seeds.pop() if len(seeds) == 1 else "")
        changes = {index: version.changes[0] for index, version in enumerate(versions) if version.changes}
        if not changes or tensor.dtype not in FLOATS:  # a counter of a saved module is the last adapter's
            return tensor
        branches = tuple(Branch(index, change.edits, recipe.scale[index]) for index, change in changes.items())
        old_rows = next(iter(changes.values())).old_rows
        products = [(edit, one.weight) for one in branches for edit in one.edits if isinstance(edit, LowRank)]
        if recipe.combine == "mean" and old_rows is None and len(products) == sum(len(one.edits) for one in branches):
            scaled = (structs.replace(edit, scale=edit.scale * weight / len(versions)) for edit, weight in products)
            return structs.replace(tensor, changes=(Change(tuple(scaled)),))  # as fast as any merge
        edit = Combine(
            str(recipe.combine), branches, len(versions), recipe.density or 1.0, tensor.seed or name, old_rows
        )
        return structs.replace(tensor, changes=(Change((edit,), old_rows=old_rows),))
