"""Putting an adapter on a loaded model, with PEFT."""

import inspect
import re
from collections.abc import Collection
from typing import Any

import torch

from peft_materialize.common.errors import MaterializeError, library_errors
from peft_materialize.formats.architecture.quiet import using_peft

from .binding import Binding
from .config import pattern_value
from .keys import PEFT_PREFIX
from .methods import is_plain_lora, moves_base


def _replace(model: Any, name: str, value: torch.Tensor) -> None:
    """Give one name a tensor of its own, wherever PEFT has wrapped its module."""
    holder, _, leaf = name.rpartition(".")
    module = model.get_submodule(holder)
    module = module.get_base_layer() if hasattr(module, "get_base_layer") else module
    old = getattr(module, leaf)
    value = value.to(old.device, old.dtype, copy=True)
    setattr(module, leaf, torch.nn.Parameter(value, False) if isinstance(old, torch.nn.Parameter) else value)


def _current(model: Any, name: str) -> torch.Tensor:
    holder, _, leaf = name.rpartition(".")
    module = model.get_submodule(holder)
    value: torch.Tensor = getattr(module.get_base_layer() if hasattr(module, "get_base_layer") else module, leaf)
    return value


def resize(model: Any, binding: Binding) -> None:
    """New rows start at zero. The binding has made sure that the adapter fills them."""
    for name, kept in binding.resized.items():
        old, shape = _current(model, name), binding.layout.shapes[name]
        if tuple(old.shape) != shape:
            new = old.new_zeros(shape)
            count = min(old.numel(), new.numel()) if kept else 0
            new.view(-1)[:count] = old.reshape(-1)[:count]
            old.data = new  # in place, so that ties hold
        module = model.get_submodule(name.rpartition(".")[0])
        for size in ("num_embeddings", "out_features"):
            if hasattr(module, size):
                setattr(module, size, shape[0])


def peft_fields(method: str) -> Collection[str]:
    with using_peft():
        import peft

    return inspect.signature(peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(method)]).parameters


def peft_config(values: dict[str, Any]) -> Any:
    import peft

    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(str(values.get("peft_type", "LORA")).upper())]
    known = {name: value for name, value in values.items() if name in inspect.signature(kind).parameters}
    return kind(**known | {"inference_mode": True})


def _lora_inputs(binding: Binding) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """A config that names each module exactly, with its own rank and alpha, and the tensors to go with it."""
    config = binding.adapter.config
    modules: list[str] = []
    parameters: list[str] = []
    tensors: dict[str, torch.Tensor] = {}
    ranks, alphas = {}, {}
    ordered = [name for name in binding.layout.shapes if name in binding.loras]
    for name in ordered:
        lora, module = binding.loras[name], name.rpartition(".")[0]
        target = name if lora.kind == "parameter" else module
        (parameters if lora.kind == "parameter" else modules).append(target)
        ranks[f"^{re.escape(target)}"], alphas[f"^{re.escape(target)}"] = lora.rank, lora.scale * lora.rank
        outer = sum(other.rpartition(".")[0] == module for other in ordered[ordered.index(name) + 1 :])
        stem = PEFT_PREFIX + module + ".base_layer" * outer
        a, b = (
            ("lora_embedding_A", "lora_embedding_B") if lora.kind == "embedding" else ("lora_A.weight", "lora_B.weight")
        )
        parts = {a: lora.a, b: lora.b, "lora_magnitude_vector": lora.magnitude, "lora_B.bias": lora.bias}
        tensors |= {f"{stem}.{part}": source.load() for part, source in parts.items() if source}
    values = {name: config.get(name, False) for name in ("use_dora", "lora_bias")}
    if moves_base(config):
        values |= {"init_lora_weights": config.get("init_lora_weights"), "loftq_config": config.get("loftq_config", {})}
    targets = {"target_modules": modules, "target_parameters": parameters or None}
    return values | targets | {"rank_pattern": ranks, "alpha_pattern": alphas}, tensors


def _other_inputs(binding: Binding) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The adapter's own config. Where modules have other names now, each field that names them is rewritten."""
    values = binding.adapter.config.values | {"modules_to_save": None, "trainable_token_indices": None}
    values |= {"ensure_weight_tying": False, "bias": "none"} if "bias" in values else {"ensure_weight_tying": False}
    modules = binding.peft_modules
    if not binding.verbatim or binding.adapter.config.get("modules_to_save"):
        for field, value in binding.adapter.config.values.items():
            if field.endswith("_pattern") and isinstance(value, dict) and binding.adapter.config.method == "ADALORA":
                values[field] = {
                    now + key[len(then) :]: ranks
                    for now, then in modules.items()
                    for key, ranks in value.items()
                    if key.startswith(f"{then}.")
                }
            elif field.endswith("_pattern") and isinstance(value, dict):
                found = {now: pattern_value(value, [then, now], None) for now, then in modules.items()}
                values[field] = {now: item for now, item in found.items() if item is not None}
        if narrowed := values.get("feedforward_modules"):
            is_in = (
                (lambda name: re.fullmatch(narrowed, name))
                if isinstance(narrowed, str)
                else (lambda name: name.endswith(tuple(narrowed)))
            )
            values["feedforward_modules"] = [now for now, then in modules.items() if is_in(then) or is_in(now)]
        values |= {"target_modules": list(modules)} | dict.fromkeys(("layers_to_transform", "layers_pattern"))
    return values, {key: source.load() for key, source in binding.peft_tensors.items()}


def _load(live: Any, tensors: dict[str, torch.Tensor], binding: Binding) -> list[str]:
    """Returns the keys that found no place.

    PEFT's loader renames LoRA keys from their form on disk. Ours have today's names already, and where a renaming
    also matches its own result, it would double a part of them.
    """
    import peft

    if not is_plain_lora(binding.adapter.config):
        return list(peft.set_peft_model_state_dict(live, dict(tensors)).unexpected_keys)
    named = {}
    for key, values in tensors.items():
        key = re.sub(r"\.lora_(embedding_)?[AB]\b", r"\g<0>.default", key)
        named[key + ".default.weight" * key.endswith(".lora_magnitude_vector")] = values
    return list(live.load_state_dict(named, strict=False).unexpected_keys)


def attach(model: Any, binding: Binding) -> Any:
    """The live PEFT model, or `model` itself if the adapter only replaces values. Tied weights end up apart."""
    import peft

    label = binding.adapter.files.label
    resize(model, binding)
    live = model
    if binding.loras or binding.peft_tensors:
        values, tensors = (_lora_inputs if is_plain_lora(binding.adapter.config) else _other_inputs)(binding)
        with library_errors(f"PEFT cannot load {label}", f"check the base ({binding.adapter.config.base_note})"):
            live = peft.PeftModel(model, peft_config(values | {"task_type": None}))
            unused = _load(live, tensors, binding)
            needed = peft.get_peft_model_state_dict(live, save_embedding_layers=False)
        if unused:
            raise MaterializeError(f"{label}: PEFT does not apply {unused[0]}", "skip it with --ignore-keys, if unused")
        if absent := [key for key in needed if key not in tensors]:
            raise MaterializeError(f"{label}: {absent[0]} is missing", "save the adapter again")
    # Only now: an initialisation that moves a tied weight moved it for all who share it.
    for group in binding.layout.ties:
        for name in group[1:] if binding.touched & set(group) else ():
            _replace(model, name, _current(model, name))
    for name, source in binding.saved.items():
        _replace(model, name, source.load())
    for name, (indices, values_of_rows) in binding.rows.items():
        weight = _current(model, name)
        weight.data[indices] = values_of_rows.load().to(weight)
    return live.eval()
