"""Guesses the plan of a plain LoRA's merge from the tensors' names alone.

Asking transformers for a model's layout takes seconds, the first time. A guess lets the writing start meanwhile. It
decides nothing: what was written for it is used only where the real plan says the very same.
"""

from typing import Any

from msgspec import Struct, structs

from peft_materialize.formats.tensors.sources import Source
from peft_materialize.merge.compute.edits import LowRank
from peft_materialize.merge.compute.plan import Change, PlannedTensor
from peft_materialize.merge.inputs.adapters.methods import needs_peft
from peft_materialize.merge.inputs.adapters.reading import read_adapter

from .spec import AdapterSpec


def guess_tensors(spec: AdapterSpec) -> list[PlannedTensor] | None:
    """Return the likely output tensors, or None unless the merge is one LoRA on floats, with the base's own names."""
    base = spec.loaded_base
    options = spec.options
    is_usual = options.dtype == "auto" and options.quantize == "none" and spec.how.engine != "transformers"
    if not is_usual or len(spec.adapters) > 1 or options.combine or not base.is_as_stored:
        return None
    adapter = read_adapter(spec.adapters[0], options)
    modules = [key.removesuffix(".lora_A.weight") for key in adapter.tensors if key.endswith(".lora_A.weight")]
    if needs_peft(adapter.config) or 2 * len(modules) != len(adapter.tensors):
        return None
    tensors = {name: PlannedTensor(name, source, source.dtype) for name, source in base.tensors.items()}
    for module in modules:
        a = adapter.tensors.get(f"{module}.lora_A.weight")
        b = adapter.tensors.get(f"{module}.lora_B.weight")
        tensor = tensors.get(f"{module}.weight")
        if not (a and b and tensor and len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1]):
            return None
        if tensor.shape != (b.shape[0], a.shape[1]):
            return None
        scale = adapter.config.scale([module], (), a.shape[0]) * options.scale[0]
        tensors[tensor.name] = structs.replace(tensor, changes=(Change((LowRank(a, b, scale),)),))
    return list(tensors.values())


def is_same_work(guessed: PlannedTensor, planned: PlannedTensor) -> bool:
    """Return whether the two planned tensors are certain to give the same bytes."""
    if not guessed.changes:  # these two fields only affect how a change is rounded
        planned = structs.replace(planned, seed="", inputs_are_rows=False)
    return bool(_by_origin(guessed) == _by_origin(planned))


def _by_origin(value: Any) -> Any:
    """Return a part of a plan in a form that can be compared, with each source replaced by its `origin`."""
    if isinstance(value, Source):
        return value.origin
    if isinstance(value, Struct):
        return type(value), _by_origin(structs.astuple(value))
    return [_by_origin(item) for item in value] if isinstance(value, tuple) else value
