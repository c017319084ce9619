"""The main operation: adapters applied to a base, in order."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from msgspec import UNSET

from ..adapters.files import AdapterFiles
from ..architecture.layout import is_multimodal
from ..checkpoints.base import Base
from ..manifest import AdapterRecord, Manifest, MergeManifest
from ..options.recipe import Recipe
from ..plan.plan import Plan
from ..progress import Progress
from ..storage.hashing import digests
from .inputs import open_inputs
from .operation import Operation

if TYPE_CHECKING:
    from ..adapters.binding import Binding
    from .adapter_plan import AdapterPlanner


class AdapterMerge(Operation):
    def __init__(self, recipe: Recipe, progress: Progress) -> None:
        self.inputs = open_inputs(recipe, progress)
        super().__init__(recipe, progress, self.inputs.base)
        parts: list[Base | AdapterFiles] = [self.inputs.base, *self.inputs.adapters]
        self.files = [file for part in parts for file in part.files.values()]
        self.labels = [part.label for part in parts]

    @property
    def contents(self) -> dict[str, Any]:
        return {
            "base": digests(self.inputs.base.files),
            "adapters": [digests(adapter.files) for adapter in self.inputs.adapters],
            "options": self.recipe.content_options(),
        }

    @functools.cached_property
    def _planner(self) -> AdapterPlanner:
        from .adapter_plan import AdapterPlanner

        return AdapterPlanner(self.inputs, self.progress)

    @property
    def float_plan(self) -> Plan:
        return self._planner.plan

    @property
    def bindings(self) -> list[Binding]:
        return self._planner.bindings

    def ready_float_plan(self) -> Plan:
        return self._planner.ready_plan()

    def recheck(self, existing: Manifest) -> Manifest:
        was_partial = isinstance(existing, MergeManifest) and existing.missing_layers
        if self.recipe.lora_r or (was_partial and not self.recipe.allow_partial):
            _ = self.plan
        return existing

    def describe(self) -> MergeManifest:
        base, adapters, config = self.inputs.base, self.inputs.adapters, self.bindings[-1].config
        return MergeManifest(
            base_model=base.label,
            adapter=adapters[0].label,
            adapter_sha256=adapters[0].weights.sha256,
            container=f"full_{config.get('model_type')}" if is_multimodal(config) else "causal_lm",
            base_commit=base.location.commit,
            adapters=[AdapterRecord(adapter.label, adapter.commit) for adapter in adapters],
            options=self.recipe.recorded_options(),
            layers_merged=len({module for binding in self.bindings for module in binding.adapted_modules}),
            left_out=[key for binding in self.bindings for key in binding.adapter.left_out],
            missing_layers=[name for binding in self.bindings for name in binding.missing],
            dequantized=bool(base.quantization and not self.plan.as_floats) or UNSET,
        )
