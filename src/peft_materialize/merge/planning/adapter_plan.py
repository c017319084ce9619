"""Planning the merge of adapters into a base."""

import dataclasses
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import structs

from peft_materialize.common.errors import Cancelled, EnvironmentFailure, MaterializeError, NotStreamable
from peft_materialize.common.files.text import json_bytes
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.side_files import loadable
from peft_materialize.common.progress import Progress
from peft_materialize.formats.architecture import configs
from peft_materialize.formats.architecture.layout import Layout
from peft_materialize.formats.tensors.dtypes import FLOATS
from peft_materialize.merge.compute.edits import Replace
from peft_materialize.merge.compute.engines.by_module import ModuleMerger
from peft_materialize.merge.compute.engines.stream_engine import StreamEngine
from peft_materialize.merge.compute.engines.template import Template
from peft_materialize.merge.compute.plan import Change, Plan, PlannedTensor
from peft_materialize.merge.inputs.adapters.binding import Binding
from peft_materialize.merge.inputs.adapters.frozen import drop_frozen
from peft_materialize.merge.inputs.adapters.matching import bind
from peft_materialize.merge.inputs.adapters.methods import needs_peft
from peft_materialize.merge.inputs.adapters.reading import Adapter, AdapterOptions, read_adapter
from peft_materialize.merge.inputs.base import CONFIG
from peft_materialize.merge.inputs.overlay import Files, overlay
from peft_materialize.merge.inputs.prompt import with_prompt
from peft_materialize.merge.inputs.ties import BaseLayouts
from peft_materialize.merge.inputs.tokenizer import tokenizer_size, with_added_tokens, without_training_limits
from peft_materialize.merge.inputs.trainers import sentence_transformers

from .audits import parameters, vocabulary
from .audits.adapters import left_out_on_request, unknown_fields
from .audits.stages import repeated_stages
from .further_layers import scaled_layer, unscaled_layers
from .inputs import Inputs, adapter_options
from .run_settings import classifier_padding, is_classifier


class AdapterPlanner:
    def __init__(self, inputs: Inputs, progress: Progress) -> None:
        self._inputs, self._progress, self._lock = inputs, progress, threading.Lock()
        base, recipe = inputs.base, inputs.recipe
        options = adapter_options(recipe)
        adapters = [read_adapter(files, options, with_extras=False) for files in inputs.adapters]
        # Reading a large tokenizer takes memory for a moment, so it comes before transformers may be loaded.
        side_files, of_prompt = _side_files(inputs)
        tokenizer_size(inputs.adapters[-1].side_files)
        layouts = BaseLayouts(base, recipe.trust_remote_code)
        template = self._template = Template(base, layouts, recipe.dtype)
        of_base = template.layout
        self.bindings: list[Binding] = []
        misfits = _misfitting_settings(inputs, layouts)
        config, obstacle = starting_config(inputs, with_unproven=not misfits), None

        def bound(adapter: Adapter) -> Binding:
            if adapter.files.shards or adapter.beside:
                drop_frozen(adapter, base.tensors, of_base)
            return bind(adapter, layouts, config, template.layout, options)

        for adapter, strength in zip(adapters, recipe.scale, strict=True):
            binding = _with_extra_weights(adapter, bound, options)
            template.reshape(binding)
            self.bindings.append(binding)
            config = binding.config
            try:
                _stream(template, binding, strength)
            except NotStreamable as error:
                obstacle = obstacle or f"{adapter.files.label} cannot be streamed: {error.message}"
        if obstacle and recipe.engine == "stream":
            raise NotStreamable(obstacle)
        touched = {name for binding in self.bindings for name in binding.touched} & template.layout.shapes.keys()
        config = _final_config(inputs, template, config)
        self.plan = Plan(
            template.tensors,
            side_files | ({} if config == base.stored_config else {CONFIG: json_bytes(config)}),
            "transformers" if obstacle or recipe.engine == "transformers" else "stream",
            frozenset(name for parameter in touched for name in template.places(parameter)),
            (*misfits, *of_prompt, *_audit(inputs, self.bindings, template.layout, config)),
        )
        self._ready = self.plan if self.plan.engine == "stream" else None

    def ready_plan(self) -> Plan:
        with self._lock:
            self._ready = self._ready or dataclasses.replace(self.plan, tensors=self._merged_by_peft())
            return self._ready

    def _merged_by_peft(self) -> dict[str, PlannedTensor]:
        from peft_materialize.merge.compute.engines.transformers_engine import merged_values

        template, bindings, recipe = self._template, self.bindings, self._inputs.recipe
        values = merged_values(self._inputs.base, template, bindings, recipe.scale, recipe, self._progress)
        strength = recipe.scale[0] if len(bindings) == 1 else 1.0
        old_rows = {
            name: _old_rows(binding, parameter, template.tensors[name])
            for binding in reversed(bindings)
            for parameter in binding.resized
            for name in template.places(parameter)
        }
        tensors = {name: structs.replace(tensor, changes=()) for name, tensor in template.tensors.items()}
        for name, merged in values.items():
            if tensors[name].dtype in FLOATS:
                change = Change((Replace(merged),), strength, old_rows.get(name))
                tensors[name] = structs.replace(tensors[name], changes=(change,))
            else:
                tensors[name] = PlannedTensor(name, merged, merged.dtype)
        return tensors


def _with_extra_weights(alone: Adapter, bound: Callable[[Adapter], Binding], options: AdapterOptions) -> Binding:
    """If the adapter fits only without the weights that were trained beside it, that is a finding."""
    if not (extras := alone.files.trained_beside):
        return bound(alone)
    try:
        return bound(read_adapter(alone.files, options))
    except (Cancelled, EnvironmentFailure):
        raise
    except MaterializeError as misfit:
        binding = bound(alone)
        names = " and ".join(file.label for file in extras)
        cause = " ".join(misfit.message.removeprefix(f"{alone.files.label}: ").split("\n  ")[:2])
        binding.findings.append(
            finding("weights-left-out", f"the trained weights in {names} cannot be merged: {cause}")
        )
        return binding


def _misfitting_settings(inputs: Inputs, layouts: BaseLayouts) -> list[Finding]:
    if not (changes := inputs.run.unproven_changes):
        return []
    config = inputs.base.config
    try:
        changed = layouts.of(configs.with_changes(config, changes))
    except MaterializeError:
        changed = None
    return list(parameters.reshaping_settings(changes, layouts.of(config), changed))


def _audit(inputs: Inputs, bindings: list[Binding], layout: Layout, config: dict[str, Any]) -> Iterator[Finding]:
    base, run = inputs.base, inputs.run
    yield from left_out_on_request(bindings)
    yield from vocabulary.tokens_without_rows(bindings[-1].adapter.files, base, bindings[-1].layout)
    if not run.added_tokens:
        yield from vocabulary.rows_without_tokens(inputs.adapters, base, config)
    yield from run.findings
    for binding in bindings:
        yield from binding.findings
        yield from unknown_fields(binding.adapter.config)
    yield from parameters.unmet_settings(run.expected, run.expected_is_recorded, config)
    yield from parameters.parameters_without_weights(base.label, bindings)
    yield from parameters.head_in_vllm(layout, config)
    yield from repeated_stages(bindings, inputs.recipe.scale)
    yield from vocabulary.lost_tokens(inputs.adapters)


def _old_rows(binding: Binding, parameter: str, tensor: PlannedTensor) -> int | None:
    """In rows as edits see them, which for a kernel are not its first dimension."""
    kept = binding.resized.get(parameter)
    return None if kept is None else kept * math.prod(tensor.shape[1:-1])


def _stream(template: Template, binding: Binding, strength: float) -> None:
    by_peft = ModuleMerger(binding, template).results() if needs_peft(binding.adapter.config) else {}
    engine = StreamEngine(binding, strength, by_peft)
    for parameter in sorted(binding.touched | by_peft.keys()):
        if parameter in binding.layout.rearranged_on_load:
            raise NotStreamable(f"transformers rearranges {parameter} when it loads the base")
        for name, placement in template.places(parameter).items():
            tensor = template.tensors[name]
            if tensor.changes and parameter in binding.resized:
                raise NotStreamable(f"it resizes {parameter}, which an earlier adapter has changed")
            owner = template.layout.tied_with(parameter)[0]
            if tensor.dtype not in FLOATS:  # a counter or an index of a module that was saved whole
                template.tensors[name] = PlannedTensor(name, binding.saved[owner], binding.saved[owner].dtype)
            elif change := engine.change(owner, placement, tensor.shape, _old_rows(binding, owner, tensor)):
                template.tensors[name] = structs.replace(tensor, changes=(*tensor.changes, change))


def merged_side_files(inputs: Inputs) -> Files:
    return _side_files(inputs)[0]


def _side_files(inputs: Inputs) -> tuple[Files, list[Finding]]:
    files: Files = dict(inputs.base.side_files)
    for adapter in inputs.adapters:
        files = overlay(files, adapter.side_files)
    if inputs.run.modules:  # as a set, since a leftover layer of the base's would not fit them
        files = {name: file for name, file in files.items() if not sentence_transformers.FILES.fullmatch(name)}
        files |= inputs.run.modules
    if inputs.run.scales_modules:
        stages = inputs.base, inputs.adapters, inputs.recipe.scale
        files |= {name: scaled_layer(name, *stages) for name in unscaled_layers(*stages, combined=False)}
    if inputs.run.added_tokens:
        files = with_added_tokens(files, inputs.run.added_tokens, inputs.recipe.trust_remote_code)
    files |= without_training_limits(files, inputs.base.side_files)
    return with_prompt({name: loadable(name, file) for name, file in files.items()}, inputs.run.prompt)


def starting_config(inputs: Inputs, with_unproven: bool = True) -> dict[str, Any]:
    """The base's, with the run's settings. Token ids wait for the end, when the vocabulary has its new size."""
    config = configs.with_changes(inputs.base.config, inputs.run.unproven_changes if with_unproven else {})
    return configs.with_changes(config, configs.without_token_ids(inputs.run.config_changes))


def _final_config(inputs: Inputs, template: Template, config: dict[str, Any]) -> dict[str, Any]:
    labels = config.get("id2label")
    config = configs.with_changes(config, inputs.run.config_changes)
    if labels:  # the head's size decides how many there are
        config = configs.with_labels(config, len(labels))
    if is_classifier(template.layout.architecture or ""):
        config = configs.with_changes(config, classifier_padding(config, inputs.base, inputs.adapters))
    rows = template.layout.shapes.get(f"{template.layout.input_embedding}.weight", (math.inf,))[0]
    pad, own = (configs.text_settings(one).get("pad_token_id") for one in (config, inputs.base.config))
    if pad != own and isinstance(pad, int) and pad >= rows:  # no model could be built with it
        config = configs.with_changes(config, configs.for_text_model(config, {"pad_token_id": own}))
    config = configs.untied(config) if template.untied_by_config else config
    if inputs.recipe.dtype != "auto":
        stated = config.get("dtype") or config.get("torch_dtype")
        recast = any(tensor.dtype != tensor.source.dtype for tensor in template.tensors.values())
        config = configs.with_dtype(config, inputs.recipe.dtype) if stated or recast else config
    return config
