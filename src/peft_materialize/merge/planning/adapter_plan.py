"""Plans the merge of adapters into a base, one after another."""

import dataclasses
import math
import threading
from collections.abc import Iterator

from msgspec import structs

from peft_materialize.common.errors import Cancelled, EnvironmentFailure, MaterializeError, NotStreamable
from peft_materialize.common.files.text import json_bytes
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.progress import Progress
from peft_materialize.formats.architecture import configs
from peft_materialize.formats.architecture.configs import Config
from peft_materialize.formats.tensors.dtypes import FLOATS
from peft_materialize.merge.compute.edits import Replace
from peft_materialize.merge.compute.engines.by_module import ModuleMerger
from peft_materialize.merge.compute.engines.output_model import OutputModel
from peft_materialize.merge.compute.engines.stream_engine import StreamEngine
from peft_materialize.merge.compute.plan import Change, Plan, PlannedTensor
from peft_materialize.merge.inputs.adapters.binding import Binding
from peft_materialize.merge.inputs.adapters.frozen import drop_frozen
from peft_materialize.merge.inputs.adapters.matching import bind
from peft_materialize.merge.inputs.adapters.methods import needs_peft
from peft_materialize.merge.inputs.adapters.reading import Adapter, read_adapter
from peft_materialize.merge.inputs.base import CONFIG
from peft_materialize.merge.inputs.ties import BaseLayouts
from peft_materialize.merge.inputs.tokenizer import tokenizer_size

from .audits import parameters, vocabulary
from .audits.adapters import left_out_on_request, unknown_fields
from .model_input.special_tokens import with_usable_special_tokens
from .side_files import final_config, plan_side_files, starting_config
from .spec import AdapterSpec


class AdapterPlanner:
    """Makes the plan for a spec as it is created. It reads headers and configs, and hardly any weights."""

    def __init__(self, spec: AdapterSpec, progress: Progress) -> None:
        self._spec = spec
        self._progress = progress
        self._lock = threading.Lock()
        base = spec.loaded_base
        adapters = [read_adapter(files, spec.options, with_extra_weights=False) for files in spec.adapters]
        # Reading a large tokenizer takes memory for a moment, so it comes before transformers may be loaded.
        side_files, of_side_files = plan_side_files(spec)
        tokenizer_size(spec.adapters[-1].side_files)

        self._layouts = BaseLayouts(base, spec.how.trust_remote_code)
        self._output = OutputModel(base, self._layouts, spec.options.dtype)
        self._base_layout = self._output.layout
        self.bindings: list[Binding] = []
        self.why_not_streamed: str | None = None
        misfits = self._misfitting_settings()
        config = starting_config(spec, with_unproven=not misfits)
        for adapter, strength in zip(adapters, spec.options.scale, strict=True):
            config = self._apply(adapter, strength, config)

        config = final_config(spec, self._output, config)
        if config != base.stored_config:
            side_files[CONFIG] = json_bytes(config)
        side_files, of_tokens = with_usable_special_tokens(side_files, base.side_files, config)
        is_streamed = self.why_not_streamed is None and spec.how.engine != "transformers"
        self.plan = Plan(
            self._output.tensors,
            side_files,
            engine="stream" if is_streamed else "transformers",
            changed=self._changed_tensors(),
            findings=(*misfits, *of_side_files, *of_tokens, *self._audit(config)),
        )
        self._ready = self.plan if is_streamed else None

    def ready_plan(self) -> Plan:
        """Return the plan with all its edits. The transformers engine has to merge the whole model for that."""
        with self._lock:
            if self._ready is None:
                self._ready = dataclasses.replace(self.plan, tensors=self._merged_by_peft())
            return self._ready

    def _apply(self, adapter: Adapter, strength: float, config: Config) -> Config:
        """Add one adapter's changes to the output, and return the config of the model that it leaves."""
        binding = self._bind_with_extra_weights(adapter, config)
        self._output.reshape(binding)
        self.bindings.append(binding)
        try:
            _add_changes(self._output, binding, strength)
        except NotStreamable as error:
            if self.why_not_streamed is None:
                self.why_not_streamed = f"{adapter.files.label} cannot be streamed: {error.message}"
        return binding.config

    def _bind(self, adapter: Adapter, config: Config) -> Binding:
        if adapter.files.shards or adapter.beside:
            drop_frozen(adapter, self._spec.loaded_base.tensors, self._base_layout, progress=self._progress)
        return bind(adapter, self._layouts, config, self._output.layout, self._spec.options.target_modules)

    def _bind_with_extra_weights(self, alone: Adapter, config: Config) -> Binding:
        """If the adapter fits only without the weights that were trained beside it, that is a finding."""
        files = alone.files
        if not files.extra_weights:
            return self._bind(alone, config)
        try:
            return self._bind(read_adapter(files, self._spec.options), config)
        except (Cancelled, EnvironmentFailure):
            raise
        except MaterializeError as misfit:
            binding = self._bind(alone, config)
            names = " and ".join(file.label for file in files.extra_weights.values())
            first_lines = misfit.message.removeprefix(f"{files.label}: ").split("\n  ")[:2]
            message = f"the trained weights in {names} cannot be merged: {' '.join(first_lines)}"
            binding.findings.append(finding("weights-left-out", message))
            return binding

    def _misfitting_settings(self) -> list[Finding]:
        """Name the run's settings if the base's weights do not fit the model that they describe."""
        changes = self._spec.run.settings
        if not changes:
            return []
        config = self._spec.base.config
        try:
            changed = self._layouts.of(configs.with_changes(config, changes))
        except MaterializeError:
            changed = None
        return list(parameters.reshaping_settings(changes, self._layouts.of(config), changed))

    def _changed_tensors(self) -> frozenset[str]:
        touched = {name for binding in self.bindings for name in binding.touched}
        in_model = touched & self._output.layout.shapes.keys()
        return frozenset(name for parameter in in_model for name in self._output.places(parameter))

    def _audit(self, config: Config) -> Iterator[Finding]:
        spec = self._spec
        last = self.bindings[-1]
        yield from spec.loaded_base.mended_names()
        yield from left_out_on_request(self.bindings)
        yield from vocabulary.tokens_without_rows(last.adapter.files, spec.base, last.layout)
        if not spec.run.added_tokens:
            yield from vocabulary.rows_without_tokens(spec.adapters, spec.base, config)
        for binding in self.bindings:
            yield from binding.findings
            yield from unknown_fields(binding.adapter.config)
        yield from parameters.parameters_without_weights(spec.base.label, self.bindings)
        yield from parameters.head_in_vllm(self._output.layout, config)
        yield from vocabulary.lost_tokens(spec.adapters)

    def _merged_by_peft(self) -> dict[str, PlannedTensor]:
        """Let PEFT merge the whole model, and plan each changed tensor as a replacement by its result."""
        from peft_materialize.merge.compute.engines.transformers_engine import merged_values

        spec = self._spec
        output = self._output
        values = merged_values(spec.loaded_base, output, self.bindings, spec.options.scale, spec.how, self._progress)
        strength = spec.options.scale[0] if len(self.bindings) == 1 else 1.0
        old_rows = {
            name: _old_rows(binding, parameter, output.tensors[name])
            for binding in reversed(self.bindings)
            for parameter in binding.resized
            for name in output.places(parameter)
        }
        tensors = {name: structs.replace(tensor, changes=()) for name, tensor in output.tensors.items()}
        for name, merged in values.items():
            if tensors[name].dtype in FLOATS:
                change = Change((Replace(merged),), strength, old_rows.get(name))
                tensors[name] = structs.replace(tensors[name], changes=(change,))
            else:
                tensors[name] = PlannedTensor(name, merged, merged.dtype)
        return tensors


def _old_rows(binding: Binding, parameter: str, tensor: PlannedTensor) -> int | None:
    """Count the rows of a resized parameter that the base has. Edits see a convolution's kernel as more rows."""
    kept = binding.resized.get(parameter)
    return None if kept is None else kept * math.prod(tensor.shape[1:-1])


def _add_changes(output: OutputModel, binding: Binding, strength: float) -> None:
    """Append to each tensor that the adapter touches the change that the stream engine computes for it."""
    by_peft = ModuleMerger(binding, output).results() if needs_peft(binding.adapter.config) else {}
    engine = StreamEngine(binding, strength, by_peft)
    for parameter in sorted(binding.touched | by_peft.keys()):
        if parameter in binding.layout.rearranged_on_load:
            raise NotStreamable(f"transformers rearranges {parameter} when it loads the base")
        owner = output.layout.tied_with(parameter)[0]
        for name, placement in output.places(parameter).items():
            tensor = output.tensors[name]
            if tensor.changes and parameter in binding.resized:
                raise NotStreamable(f"it resizes {parameter}, which an earlier adapter has changed")
            if tensor.dtype not in FLOATS:  # a counter or an index of a module that was saved whole
                output.tensors[name] = PlannedTensor(name, binding.saved[owner], binding.saved[owner].dtype)
                continue
            change = engine.change(owner, placement, tensor.shape, _old_rows(binding, owner, tensor))
            if change:
                output.tensors[name] = structs.replace(tensor, changes=(*tensor.changes, change))
