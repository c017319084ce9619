"""The models that an output is compared with: the live PEFT model, and the base."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from peft_materialize.common.files.digests import LocalFile
from peft_materialize.formats.architecture.introspect import renames_twice
from peft_materialize.formats.architecture.layout import Layout
from peft_materialize.merge.inputs.adapters.binding import Binding
from peft_materialize.merge.inputs.adapters.installed_peft import is_from_newer_peft, peft_config
from peft_materialize.merge.inputs.adapters.keys import PEFT_PREFIX
from peft_materialize.merge.inputs.adapters.live import attach, needs_transposing, resize
from peft_materialize.merge.inputs.adapters.methods import needs_peft
from peft_materialize.merge.inputs.base import Base

Loader = Callable[[Base, dict[str, Any]], Any]  # takes a model's files, and the config to load them with


def plain_base(base: Base, bindings: list[Binding], load: Loader) -> Any:
    """Load the base, with zeros for the adapters' new rows and heads, so that its logits have the output's shape."""
    last = bindings[-1]
    model = load(base, last.config)
    for binding in bindings:
        binding = _without_dropped_head(binding, last.layout)
        resize(model, binding)
        for name, kept_rows in binding.resized.items():
            model.state_dict()[name][kept_rows:] = 0
    return model


def trained_model(base: Base, bindings: list[Binding], scales: Sequence[float], load: Loader) -> Any:
    """Load the base with its last adapter live. Earlier ones are merged by PEFT, as that is what "in order" means."""
    *earlier, last = bindings
    *earlier_scales, last_scale = scales
    model = load(base, last.config)
    for binding, scale in zip(earlier, earlier_scales, strict=True):
        merge_with_peft(model, _without_dropped_head(binding, last.layout), scale)
    if last_scale == 1:
        return _load_by_peft_alone(model, last) or attach(model, last)
    if not _scales_with_alpha(last):  # PEFT has no live form of a scaled DoRA or saved module
        merge_with_peft(model, last, last_scale)
        return model
    live = attach(model, last)
    for layer in model.modules():
        if isinstance(getattr(layer, "scaling", None), dict):
            layer.scaling["default"] *= last_scale
    return live


def merge_with_peft(model: Any, binding: Binding, scale: float = 1) -> None:
    """Have PEFT merge an adapter into the model, and keep `scale` of its change. New rows are kept whole."""
    resize(model, binding)
    before = {}
    if scale != 1:
        before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    live = attach(model, binding)
    if live is not model:
        live.merge_and_unload()
    for name, after in model.state_dict().items():
        if name in before and after.is_floating_point():
            old_rows = slice(binding.resized[name]) if name in binding.resized else ...
            after[old_rows] = torch.lerp(before[name][old_rows], after[old_rows], scale)


def _without_dropped_head(binding: Binding, final_layout: Layout) -> Binding:
    """Remove an earlier stage's changes to a head that a later stage has dropped, as a reward model drops SFT's."""
    dropped = binding.layout.shapes.keys() - final_layout.shapes.keys()
    modules = {name.rpartition(".")[0] for name in dropped}
    prefixes = tuple(f"{PEFT_PREFIX}{module}." for module in modules)

    def kept(by_name: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in by_name.items() if name not in dropped and name not in modules}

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


def _scales_with_alpha(binding: Binding) -> bool:
    """Return whether scaling alpha scales the adapter's whole change."""
    has_dora = any(lora.magnitude for lora in binding.loras.values())
    return not (binding.saved or binding.rows or has_dora or needs_peft(binding.adapter.config))


def _load_by_peft_alone(model: Any, binding: Binding) -> Any:
    """Have PEFT read the adapter's files itself, so that not even our reading of them is shared with the merge.

    Return None where the installed PEFT would not read them as the trainer's did.
    """
    from peft import PeftModel

    weights = binding.adapter.files.weights
    config = binding.adapter.config
    if not binding.verbatim or not isinstance(weights, LocalFile) or not weights.path.name.startswith("adapter_model."):
        return None
    if is_from_newer_peft(config) or any(needs_transposing(binding, name) for name in binding.loras):
        return None
    if renames_twice(model):
        return None
    resize(model, binding)
    return PeftModel.from_pretrained(
        model, str(weights.path.parent), config=peft_config(config.values | {"task_type": None})
    )
