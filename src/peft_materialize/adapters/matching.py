"""Sorting an adapter's keys by what they are, and matching them to the base."""

import re
from dataclasses import dataclass, field
from typing import Any

from ..architecture.configs import with_labels, with_vocabulary
from ..architecture.layout import Layout, is_multimodal
from ..checkpoints.ties import BaseLayouts
from ..errors import MaterializeError
from ..options.recipe import Recipe
from . import embeddings
from .binding import Binding
from .coverage import check_coverage
from .files import CONFIG
from .keys import LORA_KEY, PEFT_PREFIX, TOKENS_KEY, is_shared, module_name, parameter_name
from .lora import LoraReader, is_split_qkv
from .methods import is_plain_lora
from .names import Names
from .reading import Adapter
from .unknown_models import refuse_guesses


@dataclass
class _Sorted:
    names: Names
    whole: dict[str, str] = field(default_factory=dict)  # key -> parameter
    tokens: dict[str, str] = field(default_factory=dict)  # key -> module
    lora: list[str] = field(default_factory=list)
    other: dict[str, tuple[str, str, str] | None] = field(default_factory=dict)  # key -> Names.split; None if shared
    unmatched: list[str] = field(default_factory=list)


def _sort(adapter: Adapter, layout: Layout) -> _Sorted:
    plain = is_plain_lora(adapter.config)
    stems = [module_name(key) for key in adapter.tensors]
    result = _Sorted(Names(layout, stems + ([] if plain else [stem.rpartition(".")[0] for stem in stems])))
    names = result.names
    for key in adapter.tensors:
        if parameter := names.parameter(parameter_name(key)):
            result.whole[key] = parameter
        elif (match := TOKENS_KEY.fullmatch(key)) and (module := names.module(match["module"])):
            result.tokens[key] = module
        elif plain and (match := LORA_KEY.fullmatch(key)):
            name = match["module"]
            known = names.module(name) or names.piece(name) or is_split_qkv(name, names)
            (result.lora if known else result.unmatched).append(key)
        elif not plain and (is_shared(key) or names.split(key)):
            result.other[key] = None if is_shared(key) else names.split(key)
        else:
            result.unmatched.append(key)
    return result


def _misfits(adapter: Adapter, layout: Layout, keys: _Sorted) -> list[str]:
    vocabulary = embeddings.vocabulary_parameters(layout)
    return keys.unmatched + [
        key
        for key, parameter in keys.whole.items()
        if parameter not in vocabulary and adapter.tensors[key].shape != layout.shapes[parameter]
    ]


def _with_head(
    adapter: Adapter, layouts: BaseLayouts, config: dict[str, Any], layout: Layout
) -> tuple[dict[str, Any], Layout, _Sorted]:
    """The base's own model, unless the adapter fits better on the model of its task, such as a classifier."""
    best = config, layout, _sort(adapter, layout)
    misfits = _misfits(adapter, layout, best[2])
    if not misfits or not adapter.config.task or layout.architecture is None:
        return best
    heads = [adapter.tensors[key].shape for key in misfits if not LORA_KEY.fullmatch(key)]
    for labels in sorted({shape[0] for shape in heads if len(shape) >= 2})[:3] or [0]:
        candidate = with_labels(config, labels) if labels else config
        try:
            found = layouts.of(candidate, adapter.config.task)
        except MaterializeError:  # the adapter's class does not go with this config, so the misfits are the cause
            continue
        if found.architecture and len(fewer := _misfits(adapter, found, keys := _sort(adapter, found))) < len(misfits):
            best, misfits = (candidate | {"architectures": [found.architecture]}, found, keys), fewer
    return best


def bind(adapter: Adapter, layouts: BaseLayouts, config: dict[str, Any], before: Layout, recipe: Recipe) -> Binding:
    """`config` and `before` describe the model that the adapter is applied to."""
    config, layout, keys = _with_head(adapter, layouts, config, before)
    if keys.unmatched:
        raise _unmatched(adapter, layout, keys)
    binding = Binding(adapter, config, layout)
    embeddings.bind_saved(binding, keys.whole)
    embeddings.bind_rows(binding, keys.tokens)
    if size := embeddings.new_vocabulary(binding):
        binding.config = with_vocabulary(config, size)
        binding.layout = layout = layouts.of(binding.config)
    embeddings.bind_sizes(binding, before)
    reader = LoraReader(adapter, layout, keys.names)
    reader.read(keys.lora)
    binding.loras, binding.pieces = reader.loras, set(reader.pieces)
    embeddings.share_tied_lora(binding)
    if layout.architecture is None:
        refuse_guesses(binding, layouts.may_have_conv1d)
    _bind_other_method(binding, keys)
    check_coverage(binding, keys.names, recipe)
    binding.verbatim = not reader.rewritten and _is_as_peft_saved_it(binding, keys.names)
    return binding


def _is_as_peft_saved_it(binding: Binding, names: Names) -> bool:
    adapter = binding.adapter
    if adapter.left_out or adapter.unpacked or binding.missing or adapter.files.extras or not adapter.files.config:
        return False
    if adapter.config.get("ensure_weight_tying"):  # loading can tie other modules than training did
        return False
    return all(name == now for now, name in binding.peft_modules.items()) and all(
        adapter.saved_as.get(key) == (key if is_shared(key) else PEFT_PREFIX + key)
        and names.module(module_name(key)) in (module_name(key), None)
        for key in adapter.tensors
    )


def _bind_other_method(binding: Binding, keys: _Sorted) -> None:
    adapter = binding.adapter
    for key, split in keys.other.items():
        if split:
            binding.peft_modules[split[1]] = split[0]
        binding.peft_tensors[f"{PEFT_PREFIX}{split[1]}.{split[2]}" if split else key] = adapter.tensors[key]
    if keys.other and not binding.peft_modules:
        if is_multimodal(binding.config):
            raise MaterializeError(
                f"{adapter.files.label}: its keys name no module, so the part of the base that it adapts is unknown",
                "evaluate it unmerged",
            )
        binding.peft_modules = {name: name for name in binding.layout.modules if adapter.config.targets_module(name)}


def _unmatched(adapter: Adapter, layout: Layout, keys: _Sorted) -> MaterializeError:
    first = keys.unmatched[0]
    lines = [
        f"{adapter.files.label}: {len(keys.unmatched)} of {len(adapter.tensors)} adapter tensors "
        "match nothing in the base",
        f"first: {adapter.spelled(first)}",
        f"nearest in the base: {keys.names.nearest(module_name(first))}",
        adapter.config.base_note,
    ]
    hint = "pass the model that it was trained on as --base, or skip these tensors with --ignore-keys"
    if layout.architecture is None:
        hint += "; transformers does not know this model, so names must match exactly (or add --trust-remote-code)"
    elif re.search(r"lora|delta", first) and keys.names.split(first) and is_plain_lora(adapter.config):
        hint = "this kind of tensor is not one that its config explains; skip it with --ignore-keys if it is unused"
    elif not adapter.config.task and not any(map(LORA_KEY.fullmatch, keys.unmatched)):
        hint = f'if it has a head of its own, give {CONFIG} a task_type, such as "SEQ_CLS"; otherwise {hint}'
    return MaterializeError("\n  ".join(lines), hint)
