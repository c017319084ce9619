"""The set of output tensors: the base's own, as adapters resize, untie and add to them."""

import dataclasses

from msgspec import structs

from peft_materialize.common.errors import MaterializeError
from peft_materialize.formats.architecture.layout import Placement
from peft_materialize.formats.quantization.dequantized import Dequantized
from peft_materialize.formats.tensors.dtypes import CODES, FLOATS
from peft_materialize.formats.tensors.sources import Resized, Source, same_values, transposed
from peft_materialize.merge.compute.plan import Plan, PlannedTensor, output_dtype
from peft_materialize.merge.inputs.adapters.binding import Binding
from peft_materialize.merge.inputs.adapters.methods import moves_base
from peft_materialize.merge.inputs.base import Base
from peft_materialize.merge.inputs.ties import BaseLayouts


class Template:
    def __init__(self, base: Base, layouts: BaseLayouts, dtype: str) -> None:
        self._base, self._layouts = base, layouts
        self.layout = layouts.of(base.config)
        self.tensors = {
            name: PlannedTensor(name, source, output_dtype(source, dtype)) for name, source in base.tensors.items()
        }
        self._added: dict[str, str] = {}  # parameter -> on-disk name
        self.untied_by_config = False

    def places(self, parameter: str) -> dict[str, Placement]:
        """The output tensors that hold a parameter. None do, if it is tied to one that is stored."""
        if parameter in self._added:
            return {self._added[parameter]: Placement(parameter)}
        places = {name: self.layout.placements[name] for name in self.layout.stored_as.get(parameter, [])}
        others = self.layout.tied_with(parameter)
        if parameter not in self.layout.rearranged_on_load and not any(
            o in self.layout.stored_as or o in self._added for o in others
        ):
            raise MaterializeError(
                f"the adapter changes {parameter}, but {self._base.label} has no tensor for it",
                "download the base again",
            )
        return places

    def reshape(self, binding: Binding) -> None:
        """Take on the adapter's model: its head, its vocabulary, and its ties."""
        before, self.layout = self.layout, binding.layout
        for name in before.placements.keys() - self.layout.placements.keys():
            self.tensors.pop(name, None)  # the head of the base's own task
        for parameter in self._added.keys() - self.layout.shapes.keys():
            del self.tensors[self._added.pop(parameter)]
        for parameter, kept in binding.resized.items():
            self._resize(parameter, kept)
        self._check_shapes(binding)
        parted = [group for group in self.layout.ties if not all(_alike(binding, group[0], name) for name in group[1:])]
        if parted and self.layout.unties_by_config:  # the one flag unties every group
            parted, self.untied_by_config = self.layout.ties, True
        for group in parted:
            self._untie(group)
        # The binding keeps its ties, which the model still has when this adapter is put on it.
        self.layout = dataclasses.replace(self.layout, ties=[g for g in self.layout.ties if g not in parted])
        for group in self.layout.ties:
            for name in (name for parameter in group for name in self.layout.stored_as.get(parameter, [])):
                self.tensors[name] = structs.replace(self.tensors[name], seed=group[0])
        for parameter in binding.touched & self.layout.shapes.keys():
            for name, placement in self.places(parameter).items():
                if self.layout.has_inputs_as_rows(placement):
                    self.tensors[name] = structs.replace(self.tensors[name], inputs_are_rows=True)

    def _add(self, parameter: str, like: PlannedTensor) -> None:
        usual = (name for name, placement in self.layout.published.items() if placement.parameter == parameter)
        name = self._added[parameter] = next(usual, parameter)
        self.tensors[name] = structs.replace(like, name=name)

    def _resize(self, parameter: str, kept: int) -> None:
        shape, group = self.layout.shapes[parameter], self.layout.tied_with(parameter)
        if not any(name in self.layout.stored_as or name in self._added for name in group):
            dtype = CODES[Plan(self.tensors, {}).main_dtype]
            self._add(parameter, PlannedTensor(parameter, Resized(shape, dtype, None), dtype))
            return
        for name in self.places(parameter):
            old = self.tensors[name]
            source = Resized(shape, old.source.dtype, old.source if kept else None)
            self.tensors[name] = structs.replace(old, source=source)

    def _check_shapes(self, binding: Binding) -> None:
        decoded = {
            placement.parameter
            for name, placement in self.layout.placements.items()
            if isinstance(self._base.tensors[name], Dequantized)
        }
        for parameter in sorted(binding.touched | decoded):
            for name, placement in self.places(parameter).items():
                tensor, expected = self.tensors[name], self.layout.shapes[parameter]
                if placement.whole and tensor.shape != expected:
                    raise MaterializeError(
                        f"{self._base.label}: the shapes differ: {name} is {list(tensor.shape)}, "
                        f"and its config.json makes it {list(expected)}",
                        "restore the base's own config.json",
                    )
                saved = binding.saved.get(parameter)
                if tensor.dtype in FLOATS and saved and saved.dtype.startswith(("I8", "U8", "F8")):
                    raise MaterializeError(
                        f"{binding.adapter.files.label} saves {parameter} as {saved.dtype} codes, without their scales",
                        "skip that tensor with --ignore-keys if it was not trained",
                    )
                if tensor.dtype not in FLOATS and parameter not in binding.saved:
                    raise MaterializeError(f"{name} is not a float tensor in the base", "pass the unquantized base")

    def _untie(self, group: list[str]) -> None:
        stored = next(self.tensors[name] for parameter in group for name in self.places(parameter))
        for parameter in [parameter for parameter in group if not self.places(parameter)]:
            self._add(parameter, stored)
        self._layouts.untied |= set(group)


def _same(first: Source | None, second: Source | None) -> bool:
    return same_values(first, second) if first and second else first is second


def _alike(binding: Binding, first: str, second: str) -> bool:
    """Whether the adapter does the same to two tied parameters, so that they can stay tied."""
    if {name.rpartition(".")[0] for name in (first, second)} & binding.peft_modules.keys():
        return False
    if not _same(binding.saved.get(first), binding.saved.get(second)):
        return False
    rows, other_rows = binding.rows.get(first), binding.rows.get(second)
    if (rows or other_rows) and not (
        rows and other_rows and rows.indices == other_rows.indices and _same(rows.values, other_rows.values)
    ):
        return False
    one, two = binding.loras.get(first), binding.loras.get(second)
    if not one or not two:
        return one is two
    if one.scale != two.scale or one.magnitude or two.magnitude or moves_base(binding.adapter.config):
        return False
    a, b = (two.a, two.b) if one.transposed == two.transposed else (transposed(two.b), transposed(two.a))
    return _same(one.a, a) and _same(one.b, b)
