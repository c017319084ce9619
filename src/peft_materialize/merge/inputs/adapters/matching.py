"""Sorting an adapter's keys by what they are, and matching them to the base."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.findings import Finding, finding
from peft_materialize.formats.architecture.configs import with_labels, with_vocabulary
from peft_materialize.formats.architecture.layout import Layout, is_multimodal
from peft_materialize.merge.inputs.base import Base
from peft_materialize.merge.inputs.ties import BaseLayouts

from . import embeddings
from .binding import Binding
from .coverage import check_coverage
from .idle import idle_keys
from .keys import LORA_KEY, PEFT_PREFIX, TOKENS_KEY, is_shared, module_name, parameter_name, wrapped_part
from .lora import LoraReader, is_split_qkv
from .methods import is_plain_lora
from .names import Names
from .reading import Adapter
from .unknown_models import refuse_guesses

# PEFT's tasks that add a head, and the ends of their classes' names.
HEAD_CLASSES = {
    "SEQ_CLS": "SequenceClassification",
    "TOKEN_CLS": "TokenClassification",
    "QUESTION_ANS": "QuestionAnswering",
}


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
    result = _Sorted(
        Names(
            layout,
            stems + ([] if plain else [stem.rpartition(".")[0] for stem in stems]),
            wrapped_part(adapter.saved_as.values()),
        )
    )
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
) -> tuple[tuple[dict[str, Any], Layout, _Sorted], list[Finding]]:
    """The base's own model, unless the adapter fits better on another, such as a classifier. With any doubt.

    The task that the adapter states comes first. If that is missing or does not fit, the head's tensors decide.
    """
    best = config, layout, _sort(adapter, layout)
    misfits = _misfits(adapter, layout, best[2])
    if not misfits or layout.architecture is None:
        return best, []
    heads = [adapter.tensors[key].shape for key in misfits if not LORA_KEY.fullmatch(key)]
    counts = sorted({shape[0] for shape in heads if len(shape) >= 2})[:3]

    def candidates(task: str) -> Iterator[tuple[dict[str, Any], Layout, _Sorted]]:
        resized = with_vocabulary if task.endswith("ForCTC") else with_labels  # a speech model's head is its alphabet
        for candidate in [resized(config, count) for count in counts] or [config]:
            with suppress(MaterializeError):  # that class does not go with this config, so the misfits are the cause
                if (found := layouts.of(candidate, task)).architecture:
                    yield candidate | {"architectures": [found.architecture]}, found, _sort(adapter, found)

    for one in candidates(adapter.config.task) if adapter.config.task else ():
        if len(fewer := _misfits(adapter, *one[1:])) < len(misfits):
            best, misfits = one, fewer
    if not misfits or not counts or any(map(LORA_KEY.fullmatch, misfits)):
        return best, []
    fitting = {
        one[1].architecture: one
        for task in (
            layout.architecture,
            *HEAD_CLASSES,
            f"{re.sub(r'(For[A-Z].*|Model)$', '', layout.architecture)}ForCTC",
        )
        for one in candidates(task)
        if not _misfits(adapter, *one[1:]) and _fills_head(layout, *one[1:])
    }
    names = list(fitting)
    if len(names) < 2 or names[0] == layout.architecture:
        return next(iter(fitting.values()), best), []
    doubt = (
        f"{adapter.files.label} does not name its task, and its head fits {' and '.join(map(str, names))}. "
        "The first is taken"
    )
    return fitting[names[0]], [finding("head-ambiguous", doubt)]


def _fills_head(before: Layout, layout: Layout, keys: _Sorted) -> bool:
    """Whether the adapter has each parameter of this model that the base lacks."""
    new = (name for name in layout.shapes if not any(tied in layout.stored_as for tied in layout.tied_with(name)))
    return set(new) - {*layout.optional, *layout.rearranged_on_load} <= {*keys.whole.values(), *before.shapes}


def class_with_unsaved_head(binding: Binding, layouts: BaseLayouts, task: str) -> str | None:
    """Return the task's class if the adapter lacks that class's head, and so fits only the base's own model."""
    adapter = binding.adapter
    layout = binding.layout
    if binding.has_new_head or adapter.left_out or layout.architecture is None:
        return None
    if layout.architecture.endswith(HEAD_CLASSES[task]):
        return None
    try:
        trained = layouts.of(binding.config, task)
    except MaterializeError:  # there is no such class for this config
        return None
    return None if _fills_head(layout, trained, _sort(adapter, trained)) else trained.architecture


def bind(
    adapter: Adapter, layouts: BaseLayouts, config: dict[str, Any], before: Layout, target_modules: Sequence[str]
) -> Binding:
    """`config` and `before` describe the model that the adapter is applied to."""
    (config, layout, keys), doubts = _with_head(adapter, layouts, config, before)
    if keys.unmatched:
        adapter.idle = idle_keys(adapter, keys.unmatched, layouts.base)
        keys.unmatched = [key for key in keys.unmatched if key not in adapter.idle]
    if keys.unmatched:
        raise _unmatched(adapter, layout, keys, layouts.base)
    binding = Binding(adapter, config, layout, has_new_head=layout is not before, findings=doubts)
    embeddings.bind_saved(binding, keys.whole)
    embeddings.bind_rows(binding, keys.tokens)
    if size := embeddings.new_vocabulary(binding):
        binding.config = with_vocabulary(config, size)
        binding.layout = layout = layouts.of(binding.config)
    embeddings.bind_sizes(binding, before)
    reader = LoraReader(adapter, layout, keys.names)
    reader.read(keys.lora)
    binding.loras = reader.loras
    binding.ranks = reader.ranks
    binding.pieces = set(reader.pieces)
    if reader.renested:
        message = f"{adapter.files.label} nests its experts' LoRAs in another order than PEFT, so their shapes decided"
        binding.findings.append(finding("names-mended", message))
    embeddings.share_tied_lora(binding)
    _refuse_unmergeable(binding)
    if layout.architecture is None:
        refuse_guesses(binding, layouts)
    _bind_other_method(binding, keys)
    check_coverage(binding, keys.names, target_modules)
    binding.verbatim = not (reader.rewritten or reader.renested) and _is_as_peft_saved_it(binding, keys.names)
    return binding


def _refuse_unmergeable(binding: Binding) -> None:
    on_outputs = [name for name, lora in binding.loras.items() if lora.kind != "parameter"]
    for parameter in [*on_outputs, *binding.rows]:
        if (module := parameter.removesuffix(".weight")) in binding.layout.unmergeable:
            raise MaterializeError(
                f"{binding.adapter.files.label}: {module} does more than apply its weight, and PEFT's change bypassed "
                "that in training, so no merged weight computes the same",
                "evaluate it unmerged, or train that module with modules_to_save",
            )


def _is_as_peft_saved_it(binding: Binding, names: Names) -> bool:
    adapter = binding.adapter
    if (
        adapter.left_out
        or adapter.idle
        or adapter.unpacked
        or binding.missing
        or adapter.files.new_embeddings
        or adapter.files.extra_weights
        or adapter.files.shards
        or not adapter.files.config
    ):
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


def _unmatched(adapter: Adapter, layout: Layout, keys: _Sorted, base: Base) -> MaterializeError:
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
        hint += (
            f"; transformers does not know this model, so names must match exactly (or {base.hint_for_unknown_model})"
        )
    elif re.search(r"lora|delta", first) and keys.names.split(first) and is_plain_lora(adapter.config):
        hint = "this kind of tensor is not one that its config explains; skip it with --ignore-keys if it is unused"
    elif not any(map(LORA_KEY.fullmatch, keys.unmatched)):
        hint = f"a head of the trainer's own class has no place in a transformers model; otherwise {hint}"
    return MaterializeError("\n  ".join(lines), hint)
