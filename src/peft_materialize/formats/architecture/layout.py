"""How a model's parameters in memory relate to its tensors on disk."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from peft_materialize.formats.tensors.dtypes import Shape


class Placement(NamedTuple):
    """Where an on-disk tensor lies in a parameter: in which expert, from which row, and whether it is transposed."""

    parameter: str
    expert: int | None = None
    row: int = 0
    transposed: bool = False
    whole: bool = True  # the tensor is the parameter itself


@dataclass
class Layout:
    architecture: str | None  # None: transformers does not know the model, and on-disk names are all there is
    shapes: dict[str, Shape]  # by parameter
    modules: dict[str, str]  # name -> linear, conv1d, embedding, conv, transposed (experts as [E, in, out]) or other
    placements: dict[str, Placement]  # by on-disk name
    # The names that `save_pretrained` would write, where the checkpoint has others or none. Adapters may use them.
    published: dict[str, Placement] = field(default_factory=dict)
    published_shapes: dict[str, Shape] = field(default_factory=dict)
    rearranged_on_load: list[str] = field(default_factory=list)  # by more than stacking, joining or transposing
    ties: list[list[str]] = field(default_factory=list)
    unties_by_config: bool = False
    states_tying: bool = False  # the config has the flag that PEFT goes by
    prefix: str = ""  # the backbone's module
    text_tower: str = ""
    input_embedding: str = ""
    output_embedding: str = ""
    optional: list[str] = field(default_factory=list)  # buffers and parameters that a checkpoint need not hold
    unmergeable: list[str] = field(default_factory=list)  # modules on which a LoRA is more than a change of weights
    plain_linear: list[str] = field(default_factory=list)  # the modules that bitsandbytes can stand in for
    usually_unquantized: list[str] = field(default_factory=list)
    kept_in_fp32: list[str] = field(default_factory=list)

    @functools.cached_property
    def stored_as(self) -> dict[str, list[str]]:
        """The on-disk names of each parameter that has any."""
        names: dict[str, list[str]] = {}
        for name, placement in self.placements.items():
            names.setdefault(placement.parameter, []).append(name)
        return names

    def has_inputs_as_rows(self, placement: Placement) -> bool:
        """Tied tensors must be rounded alike, so an embedding that is also a head counts as the head."""
        kind = self.modules.get(placement.parameter.rpartition(".")[0])
        if kind == "embedding":
            return len(self.tied_with(placement.parameter)) == 1
        return (kind in ("conv1d", "transposed")) != placement.transposed

    def tied_with(self, parameter: str) -> list[str]:
        """The parameter's tie group, itself included."""
        return next((group for group in self.ties if parameter in group), [parameter])


def is_multimodal(config: Mapping[str, Any]) -> bool:
    return any(isinstance(config.get(f"{part}_config"), dict) for part in ("vision", "audio", "thinker", "visual"))
