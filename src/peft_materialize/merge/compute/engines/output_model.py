"""The set of output tensors. It starts as the base's own, and each adapter may resize, untie, add or drop some."""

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


class OutputModel:
    """The output's tensors by their names on disk, and the layout of the model that they make up."""

    def __init__(self, base: Base, layouts: BaseLayouts, dtype: str) -> None:
        self._base = base
        self._layouts = layouts
        self.layout = layouts.of(base.config)
        self.tensors = {
            name: PlannedTensor(name, source, output_dtype(source, dtype)) for name, source in base.tensors.items()
        }
        self._added: dict[str, str] = {}  # the name on disk of each parameter that the base does not store
        self.untied_by_config = False  # whether the output's config must turn `tie_word_embeddings` off

    def places(self, parameter: str) -> dict[str, Placement]:
        """Return the output tensors that hold a parameter. There are none if it is stored under a tied name."""
        if parameter in self._added:
            return {self._added[parameter]: Placement(parameter)}
        places = {name: self.layout.placements[name] for name in self.layout.stored_as.get(parameter, [])}
        if not self._is_stored(parameter) and parameter not in self.layout.rearranged_on_load:
            raise MaterializeError(
                f"the adapter changes {parameter}, but {self._base.label} has no tensor for it",
                "download the base again",
            )
        return places

    def _is_stored(self, parameter: str) -> bool:
        """Return whether an output tensor holds this parameter, under any of its tied names."""
        return any(name in self.layout.stored_as or name in self._added for name in self.layout.tied_with(parameter))

    def reshape(self, binding: Binding) -> None:
        """Take on the head, the vocabulary and the ties of the model that an adapter was trained on."""
        before = self.layout
        self.layout = binding.layout
        for name in before.placements.keys() - self.layout.placements.keys():
            self.tensors.pop(name, None)  # the head of the base's own task
        for parameter in self._added.keys() - self.layout.shapes.keys():
            del self.tensors[self._added.pop(parameter)]
        for parameter, kept in binding.resized.items():
            self._resize(parameter, kept)
        self._check_shapes(binding)
        self._untie_what_diverges(binding)
        self._prepare_rounding(binding)

    def _untie_what_diverges(self, binding: Binding) -> None:
        """Untie each group of parameters that the adapter changes in different ways."""
        ties = self.layout.ties
        diverging = [group for group in ties if not all(_changed_alike(binding, group[0], name) for name in group[1:])]
        if diverging and self.layout.unties_by_config:  # the config's one flag unties every group
            diverging = ties
            self.untied_by_config = True
        for group in diverging:
            self._untie(group)
        # This is a copy. The binding's own layout keeps its ties, which the model has when the adapter is attached.
        self.layout = dataclasses.replace(self.layout, ties=[group for group in ties if group not in diverging])

    def _prepare_rounding(self, binding: Binding) -> None:
        """Give tied tensors the same seed, and mark the changed tensors that are stored as (in, out)."""
        for group in self.layout.ties:
            for parameter in group:
                for name in self.layout.stored_as.get(parameter, []):
                    self.tensors[name] = structs.replace(self.tensors[name], seed=group[0])
        for parameter in binding.touched & self.layout.shapes.keys():
            for name, placement in self.places(parameter).items():
                if self.layout.has_inputs_as_rows(placement):
                    self.tensors[name] = structs.replace(self.tensors[name], inputs_are_rows=True)

    def _add(self, parameter: str, like: PlannedTensor) -> None:
        """Add a tensor for a parameter, under the name that `save_pretrained` would give it."""
        usual_names = (name for name, placement in self.layout.published.items() if placement.parameter == parameter)
        name = next(usual_names, parameter)
        self._added[parameter] = name
        self.tensors[name] = structs.replace(like, name=name)

    def _resize(self, parameter: str, kept: int) -> None:
        """Give a parameter its new shape. It starts from zeros if none of the base's rows are `kept`."""
        shape = self.layout.shapes[parameter]
        if not self._is_stored(parameter):
            dtype = CODES[Plan(self.tensors, {}).main_dtype]
            self._add(parameter, PlannedTensor(parameter, Resized(shape, dtype, None), dtype))
            return
        for name in self.places(parameter):
            old = self.tensors[name]
            source = Resized(shape, old.source.dtype, old.source if kept else None)
            self.tensors[name] = structs.replace(old, source=source)

    def _check_shapes(self, binding: Binding) -> None:
        """Raise unless each changed or dequantized tensor has the config's shape, and a dtype that can be merged."""
        decoded = {
            placement.parameter
            for name, placement in self.layout.placements.items()
            if isinstance(self._base.tensors[name], Dequantized)
        }
        for parameter in sorted(binding.touched | decoded):
            for name, placement in self.places(parameter).items():
                tensor = self.tensors[name]
                expected = self.layout.shapes[parameter]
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
        """Give each of a group's names a tensor of its own, which starts as a copy of the stored one."""
        stored = next(self.tensors[name] for parameter in group for name in self.places(parameter))
        for parameter in [parameter for parameter in group if not self.places(parameter)]:
            self._add(parameter, stored)
        self._layouts.untied |= set(group)


def _same(first: Source | None, second: Source | None) -> bool:
    if first is None or second is None:
        return first is second
    return same_values(first, second)


def _changed_alike(binding: Binding, first: str, second: str) -> bool:
    """Return whether the adapter does the same to two tied parameters, so that they can stay tied."""
    if any(name.rpartition(".")[0] in binding.peft_modules for name in (first, second)):
        return False  # only PEFT knows what it does to them
    return (
        _same(binding.saved.get(first), binding.saved.get(second))
        and _same_trained_rows(binding, first, second)
        and _same_lora(binding, first, second)
    )


def _same_trained_rows(binding: Binding, first: str, second: str) -> bool:
    rows = binding.rows.get(first)
    other_rows = binding.rows.get(second)
    if rows is None or other_rows is None:
        return rows is other_rows
    return rows.indices == other_rows.indices and same_values(rows.values, other_rows.values)


def _same_lora(binding: Binding, first: str, second: str) -> bool:
    lora = binding.loras.get(first)
    other = binding.loras.get(second)
    if lora is None or other is None:
        return lora is other
    if lora.scale != other.scale or lora.magnitude or other.magnitude or moves_base(binding.adapter.config):
        return False
    if lora.transposed == other.transposed:
        return same_values(lora.a, other.a) and same_values(lora.b, other.b)
    # An embedding's LoRA is the transpose of a linear layer's: (B·A)ᵀ = Aᵀ·Bᵀ.
    return same_values(lora.a, transposed(other.b)) and same_values(lora.b, transposed(other.a))
