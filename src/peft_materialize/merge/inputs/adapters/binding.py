"""An adapter matched to a base. Every tensor finds its parameter here, or the merge is refused."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from peft_materialize.common.findings import Finding
from peft_materialize.formats.architecture.layout import Layout, Placement
from peft_materialize.formats.tensors.sources import Source

from .lora import Lora
from .reading import Adapter


class Rows(NamedTuple):
    """The trained rows of an embedding or a head, and their token ids."""

    indices: list[int]
    values: Source


@dataclass
class Binding:
    """A parameter takes its saved value first, then its rows, then its LoRA. Tied parameters are each listed."""

    adapter: Adapter
    config: dict[str, Any]  # the model's, with this adapter's vocabulary and head
    layout: Layout
    has_new_head: bool = False  # whether the adapter gives the model another class, such as a classifier's
    ranks: dict[str, int] = field(default_factory=dict)  # of each LoRA as it was saved, by its A's key in the file
    loras: dict[str, Lora] = field(default_factory=dict)
    pieces: set[Placement] = field(default_factory=set)  # where a fused parameter's LoRA came in parts
    saved: dict[str, Source] = field(default_factory=dict)
    rows: dict[str, Rows] = field(default_factory=dict)
    # Tensors that only PEFT can interpret, by today's key, and the names that their modules had in training.
    peft_tensors: dict[str, Source] = field(default_factory=dict)
    peft_modules: dict[str, str] = field(default_factory=dict)
    # Parameters that are new or have another size -> the rows that the base has for them.
    resized: dict[str, int] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)  # targeted, and without weights
    skips_layers: bool = False  # some of what was left out on request is the model's, and not a trainer's own head
    findings: list[Finding] = field(default_factory=list)
    verbatim: bool = False  # PEFT can load the adapter's own files

    @property
    def touched(self) -> set[str]:
        """The parameters that the adapter changes."""
        biases = {name.removesuffix("weight") + "bias" for name, lora in self.loras.items() if lora.bias}
        others = {f"{module}.weight" for module in self.peft_modules} & self.layout.shapes.keys()
        return {*self.loras, *self.saved, *self.rows, *self.resized, *biases, *others}

    @property
    def adapted_modules(self) -> set[str]:
        """The modules that the adapter changes. One that is only tied to an adapted one counts too."""
        names = {*self.loras, *self.saved, *self.rows}
        return {name.rpartition(".")[0] for name in names} | set(self.peft_modules)
