"""Everything that relies on transformers' internals. It builds models on the meta device, and reads no weights."""

import copy
import inspect
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import conversion_mapping, core_model_loading
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import get_keys_to_not_convert

from peft_materialize.common.errors import MaterializeError, library_errors
from peft_materialize.formats.tensors.dtypes import Shape

from .configs import text_part, untied
from .layout import Layout, Placement, is_multimodal
from .own_forward import unmergeable_modules
from .quiet import building

_TIED = "tie_word_embeddings"
_TASKS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
}


def model_class(config: dict[str, Any], task: str | None, remote_code: Path | None) -> tuple[Any, Any] | None:
    """The class and the config object. `task` is a PEFT task type or a class name."""
    if remote_code and (reference := _own_class(config, task)):
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        known = config["auto_map"]
        found = get_class_from_dynamic_module(reference, str(remote_code))
        settings = found.config_class
        if "AutoConfig" in known:
            settings = get_class_from_dynamic_module(known["AutoConfig"], str(remote_code))
        return found, settings.from_dict(copy.deepcopy(config))
    if str(config.get("model_type")) not in transformers.CONFIG_MAPPING:
        return None
    settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(_with_special_floats(config))
    for name in [task] if task else config.get("architectures") or []:
        if name not in _TASKS and isinstance(getattr(transformers, str(name), None), type):
            return getattr(transformers, name), settings
    if task:
        autos = [_TASKS[task]] if task in _TASKS else []
    else:
        autos = ["AutoModelForImageTextToText"] if is_multimodal(config) else []
        autos += ["AutoModelForSeq2SeqLM", "AutoModelForCausalLM", "AutoModelForMaskedLM", "AutoModel"]
    for auto in autos:
        if type(settings) in (mapping := getattr(transformers, auto)._model_mapping):
            found = mapping[type(settings)]
            return found[0] if isinstance(found, tuple | list) else found, settings
    return None


def _own_class(config: dict[str, Any], task: str | None) -> str | None:
    """The entry of `auto_map` for the task, or else for the config's architecture. It may hold no model at all."""
    models = {auto: str(entry) for auto, entry in config["auto_map"].items() if auto.startswith("AutoModel")}
    known = {entry.rpartition(".")[2]: entry for entry in models.values()} | models
    wanted = [_TASKS.get(task or "", task), *(config.get("architectures") or []), "AutoModelForCausalLM", *models]
    return next((known[name] for name in wanted if name in known), None)


def _with_special_floats(value: Any) -> Any:
    """A copy. transformers saves infinity as {"__float__": "Infinity"}."""
    if isinstance(value, dict):
        if list(value) == ["__float__"]:
            return float(value["__float__"])
        return {key: _with_special_floats(item) for key, item in value.items()}
    return [_with_special_floats(item) for item in value] if isinstance(value, list) else value


def _empty_model(config: dict[str, Any], task: str | None, remote_code: Path | None) -> Any:
    if not (found := model_class(config, task, remote_code)):
        return None
    with torch.device("meta"):
        return found[0]._from_config(found[1], attn_implementation="eager", dtype=torch.get_default_dtype())


def inspect_model(
    config: dict[str, Any], task: str | None, stored: dict[str, Shape], remote_code: Path | None
) -> Layout | None:
    """None if transformers has no such model."""
    with building(), library_errors("transformers cannot build the base from its config.json", "check that file"):
        if (model := _empty_model(config, task, remote_code)) is None:
            return None
        state = model.state_dict()
        placements, rearranged_on_load = _place(model, state, stored)
        ties = _ties(model)
        rearranged_on_load |= _under_shared_modules(model)
        saved = {name: tuple(tensor.shape) for name, tensor in to_disk_names(model, state).items()}
        published = {name: place for name, place in _place(model, state, saved)[0].items() if name not in stored}
        names = {module: name for name, module in reversed(list(model.named_modules()))}
        return Layout(
            architecture=type(model).__name__,
            shapes={name: tuple(tensor.shape) for name, tensor in state.items()},
            modules={name: _kind(module) for name, module in model.named_modules(remove_duplicate=False) if name},
            placements=placements,
            published=published,
            published_shapes={name: saved[name] for name in published},
            rearranged_on_load=sorted(rearranged_on_load),
            ties=ties,
            unties_by_config=bool(ties) and _unties_by_config(model, config, task, remote_code),
            states_tying=any(part.to_dict().get(_TIED) for part in (model.config, model.config.get_text_config())),
            prefix=model.base_model_prefix,
            text_tower=_name_of(model.get_decoder, names) if is_multimodal(config) or text_part(config) else "",
            input_embedding=_name_of(model.get_input_embeddings, names),
            output_embedding=_name_of(model.get_output_embeddings, names),
            optional=_optional(model),
            unmergeable=unmergeable_modules(model),
            plain_linear=[name for module, name in names.items() if type(module) in (torch.nn.Linear, Conv1D)],
            usually_unquantized=_usually_unquantized(model),
            kept_in_fp32=sorted(model._keep_in_fp32_modules or ()),
        )


def to_disk_names(model: Any, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return dict(core_model_loading.revert_weight_conversion(model, dict(state)))


def _optional(model: Any) -> list[str]:
    excused = [*(model._keys_to_ignore_on_load_missing or ()), *(model._keys_to_ignore_on_save or ())]
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return [name for name in model.state_dict() if name not in parameters or any(re.search(p, name) for p in excused)]


def _usually_unquantized(model: Any) -> list[str]:
    try:
        return sorted(get_keys_to_not_convert(model))
    except (NotImplementedError, AttributeError, IndexError):  # transformers cannot quantize such a model either
        return []


def with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """A config as this transformers spells it, with every field filled in. One of an unknown type stays as it is."""
    if str(config.get("model_type")) not in transformers.CONFIG_MAPPING:
        return config
    with building(), library_errors("transformers cannot read a config.json", "check that file"):
        settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(_with_special_floats(config))
        return dict(json.loads(settings.to_json_string(use_diff=False)))


def renames_twice(model: Any) -> bool:
    """Whether the renamings from disk also match names that they gave, so that PEFT's loader misplaces LoRAs."""
    mapping = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [step for step in mapping if isinstance(step, core_model_loading.WeightRenaming)]
    return any(core_model_loading.rename_source_key(name, renamings, [])[0] != name for name in model.state_dict())


def _name_of(getter: Any, names: dict[Any, str]) -> str:
    try:
        return names.get(getter(), "")
    except (NotImplementedError, AttributeError):
        return ""


def _kind(module: torch.nn.Module) -> str:
    kinds = {
        "linear": torch.nn.Linear, "conv1d": Conv1D, "embedding": torch.nn.Embedding,
        "conv": (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d),
    }  # fmt: skip
    default = "transposed" if getattr(module, "is_transposed", False) else "other"
    return next((kind for kind, classes in kinds.items() if isinstance(module, classes)), default)


def _ties(model: Any) -> list[list[str]]:
    """Groups of names for one parameter, the usual owner first."""
    declared = dict(getattr(model, "all_tied_weights_keys", None) or {})
    first_names: dict[int, str] = {}
    pairs = [(source, target) for target, source in declared.items()]
    pairs += [(first_names.setdefault(id(p), name), name) for name, p in model.named_parameters(remove_duplicate=False)]
    groups: list[list[str]] = []
    for pair in pairs:
        if pair[0] != pair[1]:
            joined = [group for group in groups if set(group) & set(pair)]
            groups = [group for group in groups if group not in joined]
            groups.append(list(dict.fromkeys([*(name for group in joined for name in group), *pair])))
    return groups


def _under_shared_modules(model: Any) -> set[str]:
    """Parameters of a module that has several names. They cannot be told apart, let alone untied."""
    names: dict[int, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[id(module)] += [f"{name}.{leaf}" for leaf, _ in module.named_parameters(recurse=False)][:1]
    holders = {name.rpartition(".")[0] for group in names.values() if len(group) > 1 for name in group}
    return {name for name in model.state_dict() if name.rpartition(".")[0] in holders}


def _unties_by_config(model: Any, config: dict[str, Any], task: str | None, remote_code: Path | None) -> bool:
    """False where `tie_word_embeddings` is ignored, or also scales the decoder's output as in T5 and its kin."""
    for kind in {type(module) for module in model.modules()}:
        if _TIED in getattr(getattr(inspect.unwrap(kind.forward), "__code__", None), "co_names", ()):
            return False
    other = _empty_model(untied(config), task, remote_code)
    return not _ties(other) and untied(other.config.to_dict()) == untied(model.config.to_dict())


def _place(model: Any, state: dict[str, Any], stored: dict[str, Shape]) -> tuple[dict[str, Placement], set[str]]:
    """Follow transformers' own renamings and converters, for each on-disk name."""
    mapping = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [step for step in mapping if isinstance(step, core_model_loading.WeightRenaming)]
    converters = [step for step in mapping if isinstance(step, core_model_loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    rename, prefix = core_model_loading.rename_source_key, model.base_model_prefix
    placements: dict[str, Placement] = {}
    converted: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(stored, key=core_model_loading.dot_natural_key):
        parameter, pattern = rename(name, renamings, converters, prefix, state)
        if parameter not in state and name in state:
            parameter, pattern = name, None
        if parameter in state and pattern is None:
            placements[name] = Placement(parameter)
        elif parameter in state:
            converted[parameter][pattern].append(name)
    rearranged_on_load = set()
    for parameter, by_source in converted.items():
        converter = by_pattern[next(iter(by_source))]
        parts = [by_source[pattern] for pattern in converter.source_patterns if pattern in by_source]
        found = _follow(converter, parameter, tuple(state[parameter].shape), parts, stored)
        if found is None:
            targets = converter.target_patterns
            rearranged_on_load |= {parameter.replace(targets[0], target) for target in targets} & state.keys()
            found = {name: Placement(parameter, whole=False) for part in parts for name in part}
        placements |= found
    return placements, rearranged_on_load


def _follow(
    converter: Any, parameter: str, shape: Shape, parts: list[list[str]], stored: dict[str, Shape]
) -> dict[str, Placement] | None:
    """Understands stacking experts, joining rows and transposing. `parts` has the names for each source pattern."""
    steps = [(type(step).__name__, step) for step in converter.operations]
    kinds = [kind for kind, _ in steps]
    if len(converter.target_patterns) != 1 or len(shape) not in (1, 2, 3):
        return None
    if kinds == ["Transpose"] and len(shape) > 1:
        step, name = steps[0][1], parts[0][0]
        if step.check_dims and stored[name] == shape:
            return {name: Placement(parameter)}
        swaps_last_two = {step.dim0 % len(shape), step.dim1 % len(shape)} == {len(shape) - 2, len(shape) - 1}
        return {name: Placement(parameter, transposed=True, whole=False)} if swaps_last_two else None
    stacked = kinds[:1] == ["MergeModulelist"] and steps[0][1].dim == 0 and len(shape) == 3
    joined = kinds[stacked:] == ["Concatenate"] and len(shape) > 1 and steps[-1][1].dim % len(shape) == len(shape) - 2
    if (kinds[stacked:] and not joined) or len(shape) != 2 + stacked:
        return None
    placements, row = {}, 0
    for names in parts:
        if len(names) != (shape[0] if stacked else 1):
            family = re.sub(r"\.\d+\.(?!.*\.\d+\.)", ".N.", names[0])
            raise MaterializeError(
                f"the base has {len(names)} tensors named {family}, and its config needs {shape[0]}",
                "download the base again",
            )
        for expert, name in enumerate(names):
            placements[name] = Placement(parameter, expert if stacked else None, row, whole=False)
        row += stored[names[0]][0]
    return placements if row == shape[-2] else None
