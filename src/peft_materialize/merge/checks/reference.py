"""The models that an output is compared with."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from peft_materialize.common.files.digests import LocalFile
from peft_materialize.formats.architecture.introspect import renames_twice
from peft_materialize.formats.architecture.layout import Layout
from peft_materialize.merge.inputs.adapters.binding import Binding
from peft_materialize.merge.inputs.adapters.keys import PEFT_PREFIX
from peft_materialize.merge.inputs.adapters.live import attach, peft_config, resize
from peft_materialize.merge.inputs.adapters.methods import needs_peft
from peft_materialize.merge.inputs.base import Base

Loader = Callable[[Base, dict[str, Any]], Any]  # takes a model's files and the config to load them with


def _within(binding: Binding, final: Layout) -> Binding:
    """An earlier stage without its changes to a head that a later one has dropped, as a reward model drops SFT's."""
    dropped = binding.layout.shapes.keys() - final.shapes.keys()
    modules = {name.rpartition(".")[0] for name in dropped}

    def kept(by_name: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in by_name.items() if name not in dropped and name not in modules}

    prefixes = tuple(f"{PEFT_PREFIX}{module}." for module in modules)
    ties = [[name for name in group if name not in dropped] for group in binding.layout.ties]
    return dataclasses.replace(
        binding,
        loras=kept(binding.loras),
        saved=kept(binding.saved),
        rows=kept(binding.rows),
        resized=kept(binding.resized),
        peft_modules=kept(binding.peft_modules),
        peft_tensors={key: tensor for key, tensor in binding.peft_tensors.items() if not key.startswith(prefixes)},
        layout=dataclasses.replace(binding.layout, ties=ties),
        verbatim=binding.verbatim and not dropped,
    )


def plain_base(base: Base, bindings: list[Binding], load: Loader) -> Any:
    """With zeros for new rows and heads, so that its logits have the same shape."""
    model = load(base, bindings[-1].config)
    for binding in (_within(one, bindings[-1].layout) for one in bindings):
        resize(model, binding)
        for name, kept in binding.resized.items():
            model.state_dict()[name][kept:] = 0
    return model


def trained_model(base: Base, bindings: list[Binding], scales: Sequence[float], load: Loader) -> Any:
    """The base with its last adapter live. Earlier ones are merged by PEFT, as that is what "in order" means."""
    model = load(base, bindings[-1].config)
    stages = [*(_within(earlier, bindings[-1].layout) for earlier in bindings[:-1]), bindings[-1]]
    for binding, strength in zip(stages, scales, strict=True):
        is_last = binding is bindings[-1]
        if strength == 1 and is_last:
            return _by_peft_alone(model, binding) or attach(model, binding)
        resize(model, binding)
        if is_last and _is_linear(binding):
            live = attach(model, binding)
            for layer in model.modules():
                if isinstance(getattr(layer, "scaling", None), dict):
                    layer.scaling["default"] *= strength
            return live
        # PEFT has no live form of a scaled DoRA or saved module, so the scale is applied to its merged weights.
        before = {name: value.clone() for name, value in model.state_dict().items()} if strength != 1 else {}
        if (live := attach(model, binding)) is not model:
            live.merge_and_unload()
        for name, after in model.state_dict().items():
            if name in before and after.is_floating_point():
                rows = slice(binding.resized[name]) if name in binding.resized else ...
                after[rows] = torch.lerp(before[name][rows], after[rows], strength)
    return model


def _is_linear(binding: Binding) -> bool:
    """Whether scaling alpha scales the whole change."""
    has_dora = any(lora.magnitude for lora in binding.loras.values())
    return not (binding.saved or binding.rows or has_dora or needs_peft(binding.adapter.config))


def _by_peft_alone(model: Any, binding: Binding) -> Any:
    """Where PEFT can read the adapter's files itself, not even our reading of them is shared with the merge."""
    from peft import PeftModel

    weights = binding.adapter.files.weights
    if not binding.verbatim or not isinstance(weights, LocalFile) or not weights.path.name.startswith("adapter_model."):
        return None
    if renames_twice(model):
        return None
    resize(model, binding)
    config = peft_config(binding.adapter.config.values | {"task_type": None})
    return PeftModel.from_pretrained(model, str(weights.path.parent), config=config)
