"""The stream engine: the LoRA family as edits of on-disk tensors. It never builds the model."""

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

_SMALL = 1 << 20


class StreamEngine:
    def __init__(self, binding: Binding, strength: float, by_peft: Mapping[str, Source]) -> None:
        """`by_peft` has the parameters whose values PEFT gives, a module at a time."""
        self._binding, self._strength, self._by_peft = binding, strength, by_peft
        self._loras = {name: _read_once(lora) if lora.experts > 1 else lora for name, lora in binding.loras.items()}

    def change(self, parameter: str, placement: Placement, shape: Shape, old_rows: int | None) -> Change | None:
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
        owner = self._loras.get(parameter.removesuffix("bias") + "weight")
        if owner and owner.bias:
            _require_whole(placement, "lora_bias")
            edits.append(Add(owner.bias, owner.scale))
        if len(edits) == 1 and isinstance(edits[0], LowRank) and old_rows is None:
            return Change((structs.replace(edits[0], scale=edits[0].scale * self._strength),))
        return Change(tuple(edits), self._strength, old_rows) if edits else None


def _read_once(lora: Lora) -> Lora:
    """For all its experts. Their columns are interleaved in B. A small A costs less whole than in many reads."""
    return dataclasses.replace(lora, a=read_once(lora.a) if lora.a.numel <= _SMALL else lora.a, b=read_once(lora.b))


def _require_whole(placement: Placement, what: str) -> None:
    if not placement.whole:
        raise NotStreamable(f"it has {what} on {placement.parameter}, which is stored in another arrangement")


def _lora_edits(lora: Lora, placement: Placement, shape: Shape) -> list[Edit]:
    if lora.kind == "conv":
        if lora.magnitude:
            raise NotStreamable(f"it has DoRA on the convolution {placement.parameter}")
        _require_whole(placement, "LoRA")
        return [Add(Product(shape, lora.b, lora.a), lora.scale)]
    flipped = lora.transposed != placement.transposed
    product = LowRank(lora.a, lora.b, lora.scale, flipped, lora.experts, placement.expert, placement.row)
    if not lora.magnitude:
        return [product]
    _require_whole(placement, "DoRA")
    return [product, Renormalize(lora.magnitude, by_column=lora.transposed)]
