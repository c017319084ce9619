"""Sorts an adapter's keys by what they are, and matches them to the base. Start with `bind`."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
    """An adapter's keys, by the kind of tensor that each holds."""

    names: Names
    whole: dict[str, str] = field(default_factory=dict)  # key -> parameter
    tokens: dict[str, str] = field(default_factory=dict)  # key -> module
    lora: list[str] = field(default_factory=list)
    other: dict[str, tuple[str, str, str] | None] = field(default_factory=dict)  # key -> Names.split; None if shared
    unmatched: list[str] = field(default_factory=list)


class _Candidate(NamedTuple):
    """A model that the adapter may have been trained as, and how its keys fit that model."""

    config: dict[str, Any]
    layout: Layout
    keys: _Sorted


def _sort(adapter: Adapter, layout: Layout) -> _Sorted:
    is_plain = is_plain_lora(adapter.config)
    modules = [module_name(key) for key in adapter.tensors]
    if not is_plain:  # other methods' tensors may lie one level below their module
        modules += [module.rpartition(".")[0] for module in modules]
    result = _Sorted(Names(layout, modules, wrapped_part(adapter.saved_as.values())))
    for key in adapter.tensors:
        _sort_key(key, result, is_plain)
    return result


def _sort_key(key: str, result: _Sorted, is_plain: bool) -> None:
    names = result.names
    parameter = names.parameter(parameter_name(key))
    tokens = TOKENS_KEY.fullmatch(key)
    module_of_tokens = names.module(tokens["module"]) if tokens else None
    if parameter:
        result.whole[key] = parameter
    elif module_of_tokens:
        result.tokens[key] = module_of_tokens
    elif is_plain and _is_lora_of_model(key, names):
        result.lora.append(key)
    elif not is_plain and is_shared(key):
        result.other[key] = None
    elif not is_plain and names.split(key):
        result.other[key] = names.split(key)
    else:
        result.unmatched.append(key)


def _is_lora_of_model(key: str, names: Names) -> bool:
    match = LORA_KEY.fullmatch(key)
    if not match:
        return False
    name = match["module"]
    return bool(names.module(name) or names.piece(name) or is_split_qkv(name, names))


def _misfits(adapter: Adapter, layout: Layout, keys: _Sorted) -> list[str]:
    """List the keys that match nothing in the model, or a parameter of another shape."""
    vocabulary = embeddings.vocabulary_parameters(layout)
    return keys.unmatched + [
        key
        for key, parameter in keys.whole.items()
        if parameter not in vocabulary and adapter.tensors[key].shape != layout.shapes[parameter]
    ]


def _with_head(
    adapter: Adapter, layouts: BaseLayouts, config: dict[str, Any], layout: Layout
) -> tuple[_Candidate, list[Finding]]:
    """Choose the base's own model, unless the adapter fits better on another, such as a classifier.

    The task that the adapter states comes first. If that is missing or does not fit, the head's tensors decide.
    """
    best = _Candidate(config, layout, _sort(adapter, layout))
    misfits = _misfits(adapter, layout, best.keys)
    if not misfits or layout.architecture is None:
        return best, []
    head_shapes = [adapter.tensors[key].shape for key in misfits if not LORA_KEY.fullmatch(key)]
    sizes = sorted({shape[0] for shape in head_shapes if len(shape) >= 2})[:3]

    if adapter.config.task:
        for candidate in _candidates(adapter, layouts, config, adapter.config.task, sizes):
            remaining = _misfits(adapter, candidate.layout, candidate.keys)
            if len(remaining) < len(misfits):
                best = candidate
                misfits = remaining
    if not misfits or not sizes or any(map(LORA_KEY.fullmatch, misfits)):
        return best, []

    family = re.sub(r"(For[A-Z].*|Model)$", "", layout.architecture)
    fitting = {}
    for task in (layout.architecture, *HEAD_CLASSES, f"{family}ForCTC"):
        for candidate in _candidates(adapter, layouts, config, task, sizes):
            fits = not _misfits(adapter, candidate.layout, candidate.keys)
            if fits and _fills_head(layout, candidate.layout, candidate.keys):
                fitting[str(candidate.layout.architecture)] = candidate
    classes = list(fitting)
    if not classes:
        return best, []
    if len(classes) == 1 or classes[0] == layout.architecture:
        return fitting[classes[0]], []
    doubt = f"{adapter.files.label} does not name its task, and its head fits {' and '.join(classes)}"
    return fitting[classes[0]], [finding("head-ambiguous", doubt)]


def _candidates(
    adapter: Adapter, layouts: BaseLayouts, config: dict[str, Any], task: str, sizes: list[int]
) -> Iterator[_Candidate]:
    """Yield the task's model with a head of each size."""
    resized = with_vocabulary if task.endswith("ForCTC") else with_labels  # a speech model's head is its alphabet
    for sized_config in [resized(config, size) for size in sizes] or [config]:
        with suppress(MaterializeError):  # that class does not go with this config, so the misfits are the cause
            layout = layouts.of(sized_config, task)
            if layout.architecture:
                yield _Candidate(
                    sized_config | {"architectures": [layout.architecture]}, layout, _sort(adapter, layout)
                )


def _fills_head(before: Layout, layout: Layout, keys: _Sorted) -> bool:
    """Return whether the adapter has each parameter of this model that the base lacks."""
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
    """Match each of the adapter's tensors to a parameter. `config` and `before` describe the model it is applied to."""
    (config, layout, keys), doubts = _with_head(adapter, layouts, config, before)
    if keys.unmatched:
        adapter.idle = idle_keys(adapter, keys.unmatched, layouts.base)
        keys.unmatched = [key for key in keys.unmatched if key not in adapter.idle]
    if keys.unmatched:
        raise _unmatched(adapter, layout, keys, layouts.base)
    binding = Binding(adapter, config, layout, has_new_head=layout is not before, findings=doubts)
    embeddings.bind_saved(binding, keys.whole)
    embeddings.bind_rows(binding, keys.tokens)
    size = embeddings.new_vocabulary(binding)
    if size:
        binding.config = with_vocabulary(config, size)
        layout = layouts.of(binding.config)
        binding.layout = layout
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
        module = parameter.removesuffix(".weight")
        if module in binding.layout.unmergeable:
            raise MaterializeError(
                f"{binding.adapter.files.label}: {module} does more than apply its weight, and PEFT's change bypassed "
                "that in training, so no merged weight computes the same",
                "evaluate it unmerged, or train that module with modules_to_save",
            )


def _is_as_peft_saved_it(binding: Binding, names: Names) -> bool:
    """Return whether PEFT, given the adapter's folder, would load the very tensors that are merged."""
    adapter = binding.adapter
    files = adapter.files
    has_other_tensors = adapter.left_out or adapter.idle or adapter.unpacked or binding.missing
    has_other_files = files.new_embeddings or files.extra_weights or files.shards or not files.config
    if has_other_tensors or has_other_files:
        return False
    if adapter.config.get("ensure_weight_tying"):  # loading can tie other modules than training did
        return False
    if any(module != trained_name for module, trained_name in binding.peft_modules.items()):
        return False
    for key in adapter.tensors:
        as_peft_spells_it = key if is_shared(key) else PEFT_PREFIX + key
        module = module_name(key)
        if adapter.saved_as.get(key) != as_peft_spells_it or names.module(module) not in (module, None):
            return False
    return True


def _bind_other_method(binding: Binding, keys: _Sorted) -> None:
    """Collect the tensors that only PEFT can interpret, under today's names."""
    adapter = binding.adapter
    for key, split in keys.other.items():
        if split is None:
            binding.peft_tensors[key] = adapter.tensors[key]
            continue
        trained_name, module, rest = split
        binding.peft_modules[module] = trained_name
        binding.peft_tensors[f"{PEFT_PREFIX}{module}.{rest}"] = adapter.tensors[key]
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
