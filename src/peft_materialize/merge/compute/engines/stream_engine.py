"""The stream engine, which expresses an adapter as edits of the tensors on disk. It never builds the model."""

import dataclasses
from collections.abc import Mapping

from msgspec import structs

from peft_materialize.common.errors import NotStreamable
from peft_materialize.formats.architecture.layout import Placement
from peft_materialize.formats.tensors.derived import Product
from peft_materialize.formats.tensors.dtypes import Shape
from peft_materialize.formats.tensors.sources import Source, read_once
from peft_materialize.merge.compute.edits import Add, Edit, LowRank, Renormalize, Replace, ReplaceRows
from peft_materialize.merge.compute.plan import Change
from peft_materialize.merge.inputs.adapters.binding import Binding
from peft_materialize.merge.inputs.adapters.lora import Lora
from peft_materialize.merge.inputs.disk_names import part_of

_SMALL_FACTOR = 1 << 20  # values


class StreamEngine:
    """Finds the change that one adapter, scaled by `strength`, makes to each output tensor.

    `by_peft` has the merged values of the parameters that PEFT itself merges (see `by_module.py`).
    """

    def __init__(self, binding: Binding, strength: float, by_peft: Mapping[str, Source]) -> None:
        self._binding = binding
        self._strength = strength
        self._by_peft = by_peft
        self._loras = {
            name: _shared_by_experts(lora) if lora.experts > 1 else lora for name, lora in binding.loras.items()
        }

    def change(self, parameter: str, placement: Placement, shape: Shape, old_rows: int | None) -> Change | None:
        """Return the change to the tensor of this `shape` that lies at `placement` in a parameter, or None.

        `old_rows` is the number of rows that the base has, if the adapter adds more.
        """
        binding = self._binding
        if parameter in self._by_peft:
            return Change((Replace(self._by_peft[parameter]),), self._strength)
        edits: list[Edit] = []
        if parameter in binding.saved:
            edits.append(Replace(part_of(binding.saved[parameter], placement, shape)))
        if parameter in binding.rows:
            _require_whole(placement, "trained tokens")
            edits.append(ReplaceRows(tuple(binding.rows[parameter].indices), binding.rows[parameter].values))
        if parameter in self._loras:
            edits += _lora_edits(self._loras[parameter], placement, shape)
        lora_of_layer = self._loras.get(parameter.removesuffix("bias") + "weight")  # found only if this is a bias
        if lora_of_layer and lora_of_layer.bias:
            _require_whole(placement, "lora_bias")
            edits.append(Add(lora_of_layer.bias, lora_of_layer.scale))
        if len(edits) == 1 and isinstance(edits[0], LowRank) and old_rows is None:
            # With the strength folded into the scale, the compiled kernel can merge it.
            return Change((structs.replace(edits[0], scale=edits[0].scale * self._strength),))
        return Change(tuple(edits), self._strength, old_rows) if edits else None


def _shared_by_experts(lora: Lora) -> Lora:
    """Read the factors of a LoRA on many experts once, and not once for each expert.

    Every expert needs all of B, in which their columns are interleaved. A small A costs less whole than in many reads.
    """
    a = read_once(lora.a) if lora.a.numel <= _SMALL_FACTOR else lora.a
    return dataclasses.replace(lora, a=a, b=read_once(lora.b))


def _require_whole(placement: Placement, what: str) -> None:
    if not placement.whole:
        raise NotStreamable(f"it has {what} on {placement.parameter}, which is stored in another arrangement")


def _lora_edits(lora: Lora, placement: Placement, shape: Shape) -> list[Edit]:
    if lora.kind == "conv":
        if lora.magnitude:
            raise NotStreamable(f"it has DoRA on the convolution {placement.parameter}")
        _require_whole(placement, "LoRA")
        return [Add(Product(shape, lora.b, lora.a), lora.scale)]
    transposed = lora.transposed != placement.transposed
    product = LowRank(lora.a, lora.b, lora.scale, transposed, lora.experts, placement.expert, placement.row)
    if not lora.magnitude:
        return [product]
    _require_whole(placement, "DoRA")
    return [product, Renormalize(lora.magnitude, by_column=lora.transposed)]
