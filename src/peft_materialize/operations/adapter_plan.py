"""Planning the merge of adapters into a base."""

import dataclasses
import functools
import math
from typing import Any

from ..adapters.binding import Binding
from ..adapters.matching import bind
from ..adapters.methods import why_not_streamable
from ..adapters.reading import read_adapter
from ..architecture import configs
from ..architecture.layout import is_multimodal
from ..checkpoints.base import CONFIG
from ..checkpoints.overlay import Files, overlay
from ..checkpoints.side_files import loadable, tokenizer_size, unexplained_weights
from ..checkpoints.ties import BaseLayouts
from ..errors import NotStreamable
from ..plan.edits import Replace
from ..plan.plan import Change, Plan, PlannedTensor
from ..progress import Progress
from ..storage.files import json_bytes
from ..tensors.sources import FLOATS
from ..units import counted
from .inputs import Inputs
from .stream_engine import StreamEngine
from .template import Template


def plan_adapters(inputs: Inputs, progress: Progress) -> tuple[Plan, list[Binding]]:
    base, recipe = inputs.base, inputs.recipe
    adapters = [read_adapter(files, recipe) for files in inputs.adapters]
    # Parsing a large tokenizer takes 200 MB for a moment, so it comes before transformers may be loaded.
    tokens = tokenizer_size(inputs.adapters[-1].side_files)
    layouts = BaseLayouts(base, recipe.trust_remote_code)
    template = Template(base, layouts, recipe.dtype)
    bindings: list[Binding] = []
    obstacle = None
    for adapter, strength in zip(adapters, recipe.scale, strict=True):
        binding = bind(adapter, layouts, bindings[-1].config if bindings else base.config, template.layout, recipe)
        template.reshape(binding)
        bindings.append(binding)
        try:
            _stream(template, binding, strength)
        except NotStreamable as error:
            obstacle = obstacle or f"{adapter.files.label} cannot be streamed: {error.message}"
    if obstacle and recipe.engine == "stream":
        raise NotStreamable(obstacle)
    plan = Plan(template.tensors, _side_files(inputs, template, bindings[-1].config))
    touched = {name for binding in bindings for name in binding.touched} & template.layout.shapes.keys()
    plan.changed = {name for parameter in touched for name in template.places(parameter)}
    if obstacle or recipe.engine == "transformers":
        plan.engine = "transformers"
        plan.prepare = functools.partial(_merge_with_peft, inputs, template, bindings, progress)
    _describe(plan, inputs, bindings, tokens)
    return plan, bindings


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


def _merge_with_peft(inputs: Inputs, template: Template, bindings: list[Binding], progress: Progress) -> None:
    from .transformers_engine import merged_values

    values = merged_values(inputs.base, template, bindings, inputs.recipe, progress)
    strength = inputs.recipe.scale[0] if len(bindings) == 1 else 1.0
    old_rows = {
        name: _old_rows(binding, parameter, template.tensors[name])
        for binding in reversed(bindings)
        for parameter in binding.resized
        for name in template.places(parameter)
    }
    for name, tensor in template.tensors.items():
        changes = (Change((Replace(values[name]),), strength, old_rows.get(name)),) if name in values else ()
        if tensor.dtype not in FLOATS and name in values:
            template.tensors[name] = PlannedTensor(name, values[name], values[name].dtype)
        else:
            template.tensors[name] = dataclasses.replace(tensor, changes=changes)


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


def _describe(plan: Plan, inputs: Inputs, bindings: list[Binding], tokens: int | None) -> None:
    config = bindings[-1].config
    left_out = [key for binding in bindings for key in binding.adapter.left_out]
    missing = [name for binding in bindings for name in binding.missing]
    plan.facts = {
        "container": f"full_{config.get('model_type')}" if is_multimodal(config) else "causal_lm",
        "layers_merged": len({module for binding in bindings for module in binding.adapted_modules}),
        "left_out": left_out,
        "missing_layers": missing,
    }
    if left_out:
        parts = [key.partition(".lora_")[0].removesuffix(".weight").rpartition(".")[2] for key in left_out]
        plan.warnings.append(
            f"left out on request: {counted(len(left_out), 'adapter tensor')}, of {', '.join(sorted(set(parts))[:12])}"
        )
    if missing:
        plan.warnings.append(f"partial adapter: no weights for {counted(len(missing), 'layer')}, from {missing[0]}")
    plan.warnings += _tokens_without_rows(inputs, bindings[-1], tokens)
    if others := unexplained_weights(inputs.base.location, inputs.base.files):
        plan.warnings.append(f"weights beside the base's own were not copied: {', '.join(others[:12])}")
    if inputs.base.quantization:
        plan.facts["dequantized"] = True


def _tokens_without_rows(inputs: Inputs, binding: Binding, size: int | None) -> list[str]:
    """No refusal, since a padding token is often added and never used. Some bases' own tokenizers have such ids too."""
    shape = binding.layout.shapes.get(f"{binding.layout.input_embedding}.weight")
    if not shape or not size or size <= shape[0] or size <= (tokenizer_size(inputs.base.side_files) or 0):
        return []
    return [
        f"the tokenizer of {binding.adapter.files.label} has {size} tokens, and the model rows for {shape[0]}: the "
        "rest cannot be used. If training resized the embeddings, save them with save_embedding_layers=True"
    ]
