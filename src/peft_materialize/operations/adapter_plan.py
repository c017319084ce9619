"""Planning the merge of adapters into a base."""

import dataclasses
import math
import threading
from collections.abc import Iterator
from typing import Any

from ..adapters.binding import Binding
from ..adapters.matching import bind
from ..adapters.methods import why_not_streamable
from ..adapters.reading import read_adapter
from ..architecture import configs
from ..checkpoints.base import CONFIG
from ..checkpoints.overlay import Files, overlay
from ..checkpoints.side_files import loadable, tokenizer_size, unexplained_weights
from ..checkpoints.ties import BaseLayouts
from ..errors import NotStreamable
from ..plan.edits import Replace
from ..plan.plan import Change, Plan, PlannedTensor
from ..progress import Progress
from ..storage.text import json_bytes
from ..tensors.dtypes import FLOATS
from ..units import counted
from .inputs import Inputs
from .stream_engine import StreamEngine
from .template import Template


class AdapterPlanner:
    def __init__(self, inputs: Inputs, progress: Progress) -> None:
        self._inputs, self._progress, self._lock = inputs, progress, threading.Lock()
        base, recipe = inputs.base, inputs.recipe
        adapters = [read_adapter(files, recipe) for files in inputs.adapters]
        # Parsing a large tokenizer takes 200 MB for a moment, so it comes before transformers may be loaded.
        tokens = tokenizer_size(inputs.adapters[-1].side_files)
        layouts = BaseLayouts(base, recipe.trust_remote_code)
        template = self._template = Template(base, layouts, recipe.dtype)
        self.bindings: list[Binding] = []
        config, obstacle = base.config, None
        for adapter, strength in zip(adapters, recipe.scale, strict=True):
            binding = bind(adapter, layouts, config, template.layout, recipe)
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
        self.plan = Plan(
            template.tensors,
            _side_files(inputs, template, config),
            "transformers" if obstacle or recipe.engine == "transformers" else "stream",
            frozenset(name for parameter in touched for name in template.places(parameter)),
            tuple(_warnings(inputs, self.bindings, tokens)),
        )
        self._ready = self.plan if self.plan.engine == "stream" else None

    def ready_plan(self) -> Plan:
        with self._lock:
            self._ready = self._ready or dataclasses.replace(self.plan, tensors=self._merged_by_peft())
            return self._ready

    def _merged_by_peft(self) -> dict[str, PlannedTensor]:
        from .transformers_engine import merged_values

        template, bindings, recipe = self._template, self.bindings, self._inputs.recipe
        values = merged_values(self._inputs.base, template, bindings, recipe, self._progress)
        strength = recipe.scale[0] if len(bindings) == 1 else 1.0
        old_rows = {
            name: _old_rows(binding, parameter, template.tensors[name])
            for binding in reversed(bindings)
            for parameter in binding.resized
            for name in template.places(parameter)
        }
        tensors = {name: dataclasses.replace(tensor, changes=()) for name, tensor in template.tensors.items()}
        for name, merged in values.items():
            if tensors[name].dtype in FLOATS:
                change = Change((Replace(merged),), strength, old_rows.get(name))
                tensors[name] = dataclasses.replace(tensors[name], changes=(change,))
            else:
                tensors[name] = PlannedTensor(name, merged, merged.dtype)
        return tensors


def _old_rows(binding: Binding, parameter: str, tensor: PlannedTensor) -> int | None:
    """In rows as edits see them, which for a kernel are not its first dimension."""
    kept = binding.resized.get(parameter)
    return None if kept is None else kept * math.prod(tensor.shape[1:-1])


def _stream(template: Template, binding: Binding, strength: float) -> None:
    if reason := why_not_streamable(binding.adapter.config):
        raise NotStreamable(reason)
    engine = StreamEngine(binding, strength)
    for parameter in sorted(binding.touched):
        if parameter in binding.layout.opaque:
            raise NotStreamable(f"transformers rearranges {parameter} when it loads the base")
        for name, placement in template.places(parameter).items():
            tensor = template.tensors[name]
            if tensor.changes and parameter in binding.resized:
                raise NotStreamable(f"it resizes {parameter}, which an earlier adapter has changed")
            owner = template.layout.tied_with(parameter)[0]
            if tensor.dtype not in FLOATS:  # a counter or an index of a module that was saved whole
                template.tensors[name] = PlannedTensor(name, binding.saved[owner], binding.saved[owner].dtype)
            elif change := engine.change(owner, placement, tensor.shape, _old_rows(binding, owner, tensor)):
                template.tensors[name] = dataclasses.replace(tensor, changes=(*tensor.changes, change))


def _side_files(inputs: Inputs, template: Template, config: dict[str, Any]) -> Files:
    files: Files = dict(inputs.base.side_files)
    for adapter in inputs.adapters:
        files = overlay(files, adapter.side_files)
    config = configs.untied(config) if template.untied_by_config else config
    if inputs.recipe.dtype != "auto":
        stated = config.get("dtype") or config.get("torch_dtype")
        recast = any(tensor.dtype != tensor.source.dtype for tensor in template.tensors.values())
        config = configs.with_dtype(config, inputs.recipe.dtype) if stated or recast else config
    changed = {} if config == inputs.base.stored_config else {CONFIG: json_bytes(config)}
    return {name: loadable(name, file) for name, file in files.items()} | changed


def _warnings(inputs: Inputs, bindings: list[Binding], tokens: int | None) -> Iterator[str]:
    if left_out := [key for binding in bindings for key in binding.adapter.left_out]:
        parts = {key.partition(".lora_")[0].removesuffix(".weight").rpartition(".")[2] for key in left_out}
        yield f"left out on request: {counted(len(left_out), 'adapter tensor')}, of {', '.join(sorted(parts)[:12])}"
    if missing := [name for binding in bindings for name in binding.missing]:
        yield f"partial adapter: no weights for {counted(len(missing), 'layer')}, from {missing[0]}"
    yield from _tokens_without_rows(inputs, bindings[-1], tokens)
    if others := unexplained_weights(inputs.base.location, inputs.base.files):
        yield f"weights beside the base's own were not copied: {', '.join(others[:12])}"


def _tokens_without_rows(inputs: Inputs, binding: Binding, size: int | None) -> list[str]:
    """No refusal, since a padding token is often added and never used. Some bases' own tokenizers have such ids too."""
    shape = binding.layout.shapes.get(f"{binding.layout.input_embedding}.weight")
    if not shape or not size or size <= shape[0] or size <= (tokenizer_size(inputs.base.side_files) or 0):
        return []
    return [
        f"the tokenizer of {binding.adapter.files.label} has {size} tokens, and the model rows for {shape[0]}: the "
        "rest cannot be used. If training resized the embeddings, save them with save_embedding_layers=True"
    ]
