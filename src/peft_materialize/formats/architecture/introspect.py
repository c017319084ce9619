"""Works out a model's `Layout` by building it on the meta device, without reading any weights.

All our use of transformers' internals is in this module. Start with `inspect_model`.
"""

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
from .quiet import quiet_transformers

_TIE_FLAG = "tie_word_embeddings"
# The auto class for each of PEFT's task types.
_AUTO_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
}


def model_class(config: dict[str, Any], task: str | None, remote_code: Path | None) -> tuple[Any, Any] | None:
    """Return the model's class and its config object, or None if transformers has no such model.

    `task` is a PEFT task type such as "SEQ_CLS", a class name, or None for the config's own architecture.
    `remote_code` is the folder of the model's own code, if the user trusts it.
    """
    if remote_code:
        reference = _remote_class_reference(config, task)
        if reference:
            return _load_remote_class(reference, config, remote_code)
    if str(config.get("model_type")) not in transformers.CONFIG_MAPPING:
        return None
    config_object = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(_with_special_floats(config))
    class_names = [task] if task else config.get("architectures") or []
    for name in class_names:
        if name not in _AUTO_CLASSES and isinstance(getattr(transformers, str(name), None), type):
            return getattr(transformers, name), config_object
    for auto_class in _auto_classes_to_try(config, task):
        mapping = getattr(transformers, auto_class)._model_mapping
        if type(config_object) in mapping:
            found = mapping[type(config_object)]
            if isinstance(found, tuple | list):
                found = found[0]
            return found, config_object
    return None


def _auto_classes_to_try(config: dict[str, Any], task: str | None) -> list[str]:
    if task:
        return [_AUTO_CLASSES[task]] if task in _AUTO_CLASSES else []
    for_text = ["AutoModelForSeq2SeqLM", "AutoModelForCausalLM", "AutoModelForMaskedLM", "AutoModel"]
    return ["AutoModelForImageTextToText", *for_text] if is_multimodal(config) else for_text


def _remote_class_reference(config: dict[str, Any], task: str | None) -> str | None:
    """Return the entry of `auto_map`, such as "modeling_x.XForCausalLM", for the task or else the architecture.

    The result is None if `auto_map` names no model at all, for example only a tokenizer.
    """
    by_auto_class = {auto: str(entry) for auto, entry in config["auto_map"].items() if auto.startswith("AutoModel")}
    by_own_name = {entry.rpartition(".")[2]: entry for entry in by_auto_class.values()}
    references = by_own_name | by_auto_class
    task_class = _AUTO_CLASSES.get(task or "", task)
    preferred = [task_class, *(config.get("architectures") or []), "AutoModelForCausalLM", *by_auto_class]
    return next((references[name] for name in preferred if name in references), None)


def _load_remote_class(reference: str, config: dict[str, Any], folder: Path) -> tuple[Any, Any]:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    remote_class = get_class_from_dynamic_module(reference, str(folder))
    config_class = remote_class.config_class
    if "AutoConfig" in config["auto_map"]:
        config_class = get_class_from_dynamic_module(config["auto_map"]["AutoConfig"], str(folder))
    return remote_class, config_class.from_dict(copy.deepcopy(config))


def _with_special_floats(value: Any) -> Any:
    """Return a deep copy of a config in which transformers' {"__float__": "Infinity"} is a real float."""
    if isinstance(value, dict):
        if list(value) == ["__float__"]:
            return float(value["__float__"])
        return {key: _with_special_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_special_floats(item) for item in value]
    return value


def _empty_model(config: dict[str, Any], task: str | None, remote_code: Path | None) -> Any:
    found = model_class(config, task, remote_code)
    if not found:
        return None
    architecture, config_object = found
    with torch.device("meta"):
        return architecture._from_config(config_object, attn_implementation="eager", dtype=torch.get_default_dtype())


def inspect_model(
    config: dict[str, Any], task: str | None, stored: dict[str, Shape], remote_code: Path | None
) -> Layout | None:
    """Return the model's layout, or None if transformers has no such model.

    `stored` has the shape of each of the checkpoint's tensors. The other arguments are those of `model_class`.
    """
    with (
        quiet_transformers(),
        library_errors("transformers cannot build the base from its config.json", "check that file"),
    ):
        model = _empty_model(config, task, remote_code)
        if model is None:
            return None
        state = model.state_dict()
        placements, rearranged_on_load = _place(model, state, stored)
        ties = _ties(model)
        rearranged_on_load |= _under_shared_modules(model)
        saved = {name: tuple(tensor.shape) for name, tensor in to_disk_names(model, state).items()}
        saved_placements, _ = _place(model, state, saved)
        published = {name: placement for name, placement in saved_placements.items() if name not in stored}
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
            states_tying=any(part.to_dict().get(_TIE_FLAG) for part in (model.config, model.config.get_text_config())),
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
    """Convert entries of a model's state dict to the names and shapes that `save_pretrained` would write."""
    return dict(core_model_loading.revert_weight_conversion(model, dict(state)))


def _optional(model: Any) -> list[str]:
    """Return the buffers, and the parameters that the model's class allows a checkpoint to lack."""
    patterns = [*(model._keys_to_ignore_on_load_missing or ()), *(model._keys_to_ignore_on_save or ())]
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return [
        name
        for name in model.state_dict()
        if name not in parameters or any(re.search(pattern, name) for pattern in patterns)
    ]


def _usually_unquantized(model: Any) -> list[str]:
    try:
        return sorted(get_keys_to_not_convert(model))
    except (NotImplementedError, AttributeError, IndexError):  # transformers cannot quantize such a model either
        return []


def with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config as the installed transformers writes it, with every default. An unknown type is unchanged."""
    if str(config.get("model_type")) not in transformers.CONFIG_MAPPING:
        return config
    with quiet_transformers(), library_errors("transformers cannot read a config.json", "check that file"):
        config_object = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(_with_special_floats(config))
        return dict(json.loads(config_object.to_json_string(use_diff=False)))


def renames_twice(model: Any) -> bool:
    """Return whether transformers' renamings on load would change a name that they have already renamed.

    PEFT's loader applies them to an adapter's keys, and so misplaces the LoRAs of such a model.
    """
    mapping = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [step for step in mapping if isinstance(step, core_model_loading.WeightRenaming)]
    return any(core_model_loading.rename_source_key(name, renamings, [])[0] != name for name in model.state_dict())


def _name_of(getter: Any, names: dict[Any, str]) -> str:
    """Return the name of the module that `getter` returns, or "" if the model has none."""
    try:
        return names.get(getter(), "")
    except (NotImplementedError, AttributeError):
        return ""


def _kind(module: torch.nn.Module) -> str:
    if isinstance(module, torch.nn.Linear):
        return "linear"
    if isinstance(module, Conv1D):
        return "conv1d"
    if isinstance(module, torch.nn.Embedding):
        return "embedding"
    if isinstance(module, torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d):
        return "conv"
    return "transposed" if getattr(module, "is_transposed", False) else "other"


def _ties(model: Any) -> list[list[str]]:
    """Return the groups of names that share a parameter. The name under which it is usually saved comes first."""
    declared = dict(getattr(model, "all_tied_weights_keys", None) or {})
    pairs = [(source, target) for target, source in declared.items()]
    first_names: dict[int, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        first_name = first_names.setdefault(id(parameter), name)
        pairs.append((first_name, name))
    groups: list[list[str]] = []
    for source, target in pairs:
        if source != target:
            overlapping = [group for group in groups if source in group or target in group]
            groups = [group for group in groups if group not in overlapping]
            members = [name for group in overlapping for name in group]
            groups.append(list(dict.fromkeys([*members, source, target])))
    return groups


def _under_shared_modules(model: Any) -> set[str]:
    """Return the parameters of modules that appear under several names. They cannot be told apart, nor untied."""
    names_by_module: dict[int, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if list(module.parameters(recurse=False)):
            names_by_module[id(module)].append(name)
    shared = {name for names in names_by_module.values() if len(names) > 1 for name in names}
    return {name for name in model.state_dict() if name.rpartition(".")[0] in shared}


def _unties_by_config(model: Any, config: dict[str, Any], task: str | None, remote_code: Path | None) -> bool:
    """Return whether turning `tie_word_embeddings` off unties the model and does nothing else.

    Some models ignore the flag. Others read it in their forward pass, as T5 does to scale the decoder's output.
    """
    for module_class in {type(module) for module in model.modules()}:
        forward_code = getattr(inspect.unwrap(module_class.forward), "__code__", None)
        if _TIE_FLAG in getattr(forward_code, "co_names", ()):
            return False
    other = _empty_model(untied(config), task, remote_code)
    return not _ties(other) and untied(other.config.to_dict()) == untied(model.config.to_dict())


def _place(model: Any, state: dict[str, Any], stored: dict[str, Shape]) -> tuple[dict[str, Placement], set[str]]:
    """Find where transformers loads each stored tensor, by following its own renamings and converters.

    Returns the placements, and the parameters whose conversion a `Placement` cannot describe.
    """
    mapping = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [step for step in mapping if isinstance(step, core_model_loading.WeightRenaming)]
    converters = [step for step in mapping if isinstance(step, core_model_loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    prefix = model.base_model_prefix
    placements: dict[str, Placement] = {}
    # For each parameter that a converter builds: the stored names that match each of its source patterns.
    converted: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(stored, key=core_model_loading.dot_natural_key):
        parameter, pattern = core_model_loading.rename_source_key(name, renamings, converters, prefix, state)
        if parameter not in state and name in state:
            placements[name] = Placement(name)
        elif parameter in state and pattern is None:
            placements[name] = Placement(parameter)
        elif parameter in state:
            converted[parameter][pattern].append(name)
    rearranged_on_load = set()
    for parameter, by_source in converted.items():
        converter = by_pattern[next(iter(by_source))]
        parts = [by_source[pattern] for pattern in converter.source_patterns if pattern in by_source]
        found = _follow_converter(converter, parameter, tuple(state[parameter].shape), parts, stored)
        if found is None:
            targets = converter.target_patterns
            rearranged_on_load |= {parameter.replace(targets[0], target) for target in targets} & state.keys()
            found = {name: Placement(parameter, whole=False) for part in parts for name in part}
        placements |= found
    return placements, rearranged_on_load


def _follow_converter(
    converter: Any, parameter: str, shape: Shape, parts: list[list[str]], stored: dict[str, Shape]
) -> dict[str, Placement] | None:
    """Place the tensors that one converter reads. `parts` has their names, for each of its source patterns.

    A converter may transpose a matrix, stack experts, join rows, or do the last two in turn. For any other
    conversion the result is None.
    """
    operations = converter.operations
    kinds = [type(operation).__name__ for operation in operations]
    if len(converter.target_patterns) != 1 or len(shape) not in (1, 2, 3):
        return None
    if kinds == ["Transpose"] and len(shape) > 1:
        name = parts[0][0]
        placement = _follow_transpose(operations[0], parameter, shape, stored[name])
        return {name: placement} if placement else None
    stacks_experts = kinds[:1] == ["MergeModulelist"] and operations[0].dim == 0 and len(shape) == 3
    if not stacks_experts and len(shape) != 2:
        return None
    other_kinds = kinds[1:] if stacks_experts else kinds
    joins_rows = other_kinds == ["Concatenate"] and operations[-1].dim % len(shape) == len(shape) - 2
    if other_kinds and not joins_rows:
        return None
    names_per_part = shape[0] if stacks_experts else 1
    placements = {}
    row = 0
    for names in parts:
        if len(names) != names_per_part:
            family = re.sub(r"\.\d+\.(?!.*\.\d+\.)", ".N.", names[0])
            raise MaterializeError(
                f"the base has {len(names)} tensors named {family}, and its config needs {shape[0]}",
                "download the base again",
            )
        for expert, name in enumerate(names):
            placements[name] = Placement(parameter, expert if stacks_experts else None, row, whole=False)
        row += stored[names[0]][0]
    return placements if row == shape[-2] else None


def _follow_transpose(transpose: Any, parameter: str, shape: Shape, stored_shape: Shape) -> Placement | None:
    if transpose.check_dims and stored_shape == shape:  # transformers then leaves the tensor as it is
        return Placement(parameter)
    swapped_axes = {transpose.dim0 % len(shape), transpose.dim1 % len(shape)}
    if swapped_axes == {len(shape) - 2, len(shape) - 1}:
        return Placement(parameter, transposed=True, whole=False)
    return None
