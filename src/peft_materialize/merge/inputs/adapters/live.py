"""Putting an adapter on a loaded model, with PEFT. The result is the live model, in which it is not merged."""

import re
from typing import Any

import torch

from peft_materialize.common.errors import MaterializeError, library_errors

from .binding import Binding
from .config import AdapterConfig, pattern_value
from .installed_peft import check_peft_can_merge, is_from_newer_peft, peft_config, transposes_experts, upgrade_hint
from .keys import PEFT_PREFIX
from .lora import Lora
from .methods import is_plain_lora, moves_base

ConfigValues = dict[str, Any]
NamedTensors = dict[str, torch.Tensor]


def attach(model: Any, binding: Binding) -> Any:
    """Return the live PEFT model, or `model` itself if the adapter only replaces values. Tied weights end up apart."""
    resize(model, binding)
    live = model
    if binding.loras or binding.peft_tensors:
        live = _wrap_with_peft(model, binding)
    # Ties are cut only now: an initialisation that moves a tied weight has moved it for all who share it.
    for group in binding.layout.ties:
        if binding.touched & set(group):
            for name in group[1:]:
                _replace_tensor(model, name, _tensor_named(model, name))
    for name, source in binding.saved.items():
        _replace_tensor(model, name, source.load())
    for name, rows in binding.rows.items():
        weight = _tensor_named(model, name)
        weight.data[rows.indices] = rows.values.load().to(weight)
    return live.eval()


def resize(model: Any, binding: Binding) -> None:
    """Give embeddings and heads the adapter's size. New rows start at zero, and the adapter is known to fill them."""
    for name, kept_rows in binding.resized.items():
        old = _tensor_named(model, name)
        shape = binding.layout.shapes[name]
        if tuple(old.shape) != shape:
            new = old.new_zeros(shape)
            if kept_rows:
                count = min(old.numel(), new.numel())
                new.view(-1)[:count] = old.reshape(-1)[:count]
            old.data = new  # in place, so that ties hold
        module = model.get_submodule(_module_of(name))
        for attribute in ("num_embeddings", "out_features"):
            if hasattr(module, attribute):
                setattr(module, attribute, shape[0])


def needs_transposing(binding: Binding, name: str) -> bool:
    """Return whether the LoRA of this parameter is for fused experts, which the installed PEFT turns the other way."""
    lora = binding.loras[name]
    is_fused = lora.kind == "parameter" and len(binding.layout.shapes[name]) == 3
    is_stored_transposed = binding.layout.modules[_module_of(name)] == "transposed"
    return is_fused and transposes_experts(is_stored_transposed) != lora.transposed


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _holder_of(model: Any, name: str) -> tuple[Any, str]:
    """Return the module that holds a tensor, inside PEFT's wrapper if it has one, and the tensor's name there."""
    module_name, _, leaf = name.rpartition(".")
    module = model.get_submodule(module_name)
    if hasattr(module, "get_base_layer"):
        module = module.get_base_layer()
    return module, leaf


def _tensor_named(model: Any, name: str) -> torch.Tensor:
    tensor: torch.Tensor = getattr(*_holder_of(model, name))
    return tensor


def _replace_tensor(model: Any, name: str, value: torch.Tensor) -> None:
    """Give one name a copy of `value`, which it shares with no other."""
    module, leaf = _holder_of(model, name)
    old = getattr(module, leaf)
    value = value.to(old.device, old.dtype, copy=True)
    if isinstance(old, torch.nn.Parameter):
        value = torch.nn.Parameter(value, requires_grad=False)
    setattr(module, leaf, value)


def _wrap_with_peft(model: Any, binding: Binding) -> Any:
    """Have PEFT add its layers and load the adapter's tensors. Each tensor must have a place, and each place one."""
    import peft

    config = binding.adapter.config
    label = binding.adapter.files.label
    check_peft_can_merge(config)
    if is_plain_lora(config):
        values = _lora_config(binding)
        tensors = _lora_tensors(binding)
    else:
        values = _other_method_config(binding)
        tensors = {key: source.load() for key, source in binding.peft_tensors.items()}
    upgrade = None
    if is_from_newer_peft(config) and not is_plain_lora(config):  # some methods have changed how they are saved
        upgrade = upgrade_hint(config.peft_version)
    with library_errors(f"PEFT cannot load {label}", upgrade or f"check the base ({config.base_note})"):
        live = peft.PeftModel(model, peft_config(values | {"task_type": None}))
        unused = _load_tensors(live, tensors, config)
        needed = peft.get_peft_model_state_dict(live, save_embedding_layers=False)
    if unused:
        hint = upgrade or "skip it with --ignore-keys, if unused"
        raise MaterializeError(f"{label}: PEFT does not apply {unused[0]}", hint)
    missing = [key for key in needed if key not in tensors]
    if missing:
        raise MaterializeError(f"{label}: {missing[0]} is missing", upgrade or "save the adapter again")
    return live


def _adapted_parameters(binding: Binding) -> list[str]:
    """Return the parameters that have a LoRA in the model's order, which is the order in which PEFT wraps them."""
    return [name for name in binding.layout.shapes if name in binding.loras]


def _lora_config(binding: Binding) -> ConfigValues:
    """Return a LoRA config that names each module exactly, with its own rank and alpha."""
    modules = []
    parameters = []
    ranks = {}
    alphas = {}
    for name in _adapted_parameters(binding):
        lora = binding.loras[name]
        if lora.kind == "parameter":
            target = name
            parameters.append(target)
        else:
            target = _module_of(name)
            modules.append(target)
        pattern = f"^{re.escape(target)}"
        ranks[pattern] = lora.rank
        alphas[pattern] = lora.scale * lora.rank
    config = binding.adapter.config
    values = {
        "target_modules": modules,
        "target_parameters": parameters or None,
        "rank_pattern": ranks,
        "alpha_pattern": alphas,
        "use_dora": config.get("use_dora", False),
        "lora_bias": config.get("lora_bias", False),
    }
    if moves_base(config):
        values["init_lora_weights"] = config.get("init_lora_weights")
        values["loftq_config"] = config.get("loftq_config", {})
    return values


def _lora_tensors(binding: Binding) -> NamedTensors:
    """Return the tensors for `_lora_config`, under keys such as `base_model.model.lm_head.lora_A.weight`."""
    tensors = {}
    adapted = _adapted_parameters(binding)
    for index, name in enumerate(adapted):
        lora = binding.loras[name]
        module = _module_of(name)
        # Each later parameter of the same module puts another wrapper around this one's.
        outer_wrappers = sum(_module_of(later) == module for later in adapted[index + 1 :])
        stem = PEFT_PREFIX + module + ".base_layer" * outer_wrappers
        if needs_transposing(binding, name):
            a, b = _transposed_factors(lora)
        else:
            a, b = lora.a.load(), lora.b.load()
        if lora.kind == "embedding":
            tensors[f"{stem}.lora_embedding_A"] = a
            tensors[f"{stem}.lora_embedding_B"] = b
        else:
            tensors[f"{stem}.lora_A.weight"] = a
            tensors[f"{stem}.lora_B.weight"] = b
        if lora.magnitude:
            tensors[f"{stem}.lora_magnitude_vector"] = lora.magnitude.load()
        if lora.bias:
            tensors[f"{stem}.lora_B.bias"] = lora.bias.load()
    return tensors


def _transposed_factors(lora: Lora) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the A and B whose product is the transpose of this LoRA's, for each fused expert: (B·A)ᵀ = Aᵀ·Bᵀ."""
    a = lora.a.load().reshape(lora.experts, lora.rank, -1)
    b = lora.b.load().reshape(-1, lora.rank, lora.experts)
    return b.permute(2, 1, 0).flatten(0, 1), a.permute(2, 1, 0).flatten(1, 2)


def _other_method_config(binding: Binding) -> ConfigValues:
    """Return the adapter's own config, without the parts that `attach` applies itself, such as saved modules."""
    config = binding.adapter.config
    values = config.values | {"modules_to_save": None, "trainable_token_indices": None, "ensure_weight_tying": False}
    if "bias" in values:
        values["bias"] = "none"
    if not binding.verbatim or config.get("modules_to_save"):
        values |= _fields_with_todays_names(config, binding.peft_modules)
    return values


def _fields_with_todays_names(config: AdapterConfig, trained_names: dict[str, str]) -> ConfigValues:
    """Rewrite each field that names modules. `trained_names` maps each module's name to the one it had in training."""
    fields: ConfigValues = {}
    for field, patterns in config.values.items():
        if field.endswith("_pattern") and isinstance(patterns, dict):
            if config.method == "ADALORA":
                fields[field] = _rename_adalora_keys(patterns, trained_names)
            else:
                fields[field] = _resolve_patterns(patterns, trained_names)
    feedforward = config.values.get("feedforward_modules")
    if feedforward:
        fields["feedforward_modules"] = [
            name
            for name, trained_name in trained_names.items()
            if _is_selected(trained_name, feedforward) or _is_selected(name, feedforward)
        ]
    return fields | {"target_modules": list(trained_names), "layers_to_transform": None, "layers_pattern": None}


def _rename_adalora_keys(ranks: dict[str, Any], trained_names: dict[str, str]) -> dict[str, Any]:
    """Rename the keys of AdaLoRA's `rank_pattern`, which are whole names such as `layers.0.q_proj.lora_E`."""
    renamed = {}
    for name, trained_name in trained_names.items():
        for key, value in ranks.items():
            if key.startswith(f"{trained_name}."):
                renamed[name + key.removeprefix(trained_name)] = value
    return renamed


def _resolve_patterns(patterns: dict[str, Any], trained_names: dict[str, str]) -> dict[str, Any]:
    """Return the value that a field such as `alpha_pattern` gives each module, by the module's name."""
    resolved = {}
    for name, trained_name in trained_names.items():
        value = pattern_value(patterns, [trained_name, name], None)
        if value is not None:
            resolved[name] = value
    return resolved


def _is_selected(module: str, selector: str | list[str]) -> bool:
    """Match a module's name as PEFT does: against a regular expression, or a list of endings."""
    if isinstance(selector, str):
        return re.fullmatch(selector, module) is not None
    return module.endswith(tuple(selector))


def _load_tensors(live: Any, tensors: NamedTensors, config: AdapterConfig) -> list[str]:
    """Load the tensors into PEFT's layers, and return the keys that found no place."""
    import peft

    if not is_plain_lora(config):
        return list(peft.set_peft_model_state_dict(live, dict(tensors)).unexpected_keys)
    # PEFT's loader renames LoRA keys from their form on disk. Ours have today's names already, and where a renaming
    # also matches its own result, it would double a part of them.
    state = {}
    for key, tensor in tensors.items():
        key = re.sub(r"\.lora_(embedding_)?[AB]\b", r"\g<0>.default", key)
        if key.endswith(".lora_magnitude_vector"):
            key += ".default.weight"
        state[key] = tensor
    return list(live.load_state_dict(state, strict=False).unexpected_keys)
