"""How a model's parameters in memory relate to its tensors on disk."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from peft_materialize.formats.tensors.dtypes import Shape


class Placement(NamedTuple):
    """Where a tensor on disk lies within a parameter in memory.

    For example, Mixtral stores `experts.3.w3.weight`, which transformers loads into the second half of the rows of
    expert 3 in the parameter `experts.gate_up_proj`.
    """

    parameter: str
    expert: int | None = None  # its index in a stack of experts
    row: int = 0  # the first row that it fills in a fused parameter
    transposed: bool = False
    whole: bool = True  # whether the tensor is the entire parameter, as it is


@dataclass
class Layout:
    """A model's parameters and modules, and the tensors of one checkpoint that fill them."""

    # The class's name, such as "LlamaForCausalLM". None if transformers does not know the model.
    architecture: str | None
    # The shape of each entry of the state dict.
    shapes: dict[str, Shape]
    # Each module's kind: "linear", "conv1d" (GPT-2's linear layer), "embedding", "conv", "transposed" (a stack of
    # experts as [experts, in, out]) or "other".
    modules: dict[str, str]
    # The place of each of the checkpoint's tensors, by its name on disk.
    placements: dict[str, Placement]
    # The tensors that `save_pretrained` would write, where the checkpoint has other names or none. Adapters may use
    # these names.
    published: dict[str, Placement] = field(default_factory=dict)
    published_shapes: dict[str, Shape] = field(default_factory=dict)
    # The parameters that transformers builds from their tensors by more than stacking, joining or transposing.
    rearranged_on_load: list[str] = field(default_factory=list)
    # Groups of names that share one parameter, such as ["model.embed_tokens.weight", "lm_head.weight"].
    ties: list[list[str]] = field(default_factory=list)
    # Whether setting `tie_word_embeddings` to false unties them all, and has no other effect.
    unties_by_config: bool = False
    # Whether the config sets `tie_word_embeddings`, which is what PEFT goes by.
    states_tying: bool = False
    # The names of four modules, each "" if the model has none.
    prefix: str = ""  # the backbone, such as "model"
    text_tower: str = ""  # the language model inside a multimodal one, such as "model.language_model"
    input_embedding: str = ""  # such as "model.embed_tokens"
    output_embedding: str = ""  # such as "lm_head"
    # The buffers and parameters that a checkpoint need not hold.
    optional: list[str] = field(default_factory=list)
    # The modules on which a LoRA does more than change the weight, so that no merge is exact.
    unmergeable: list[str] = field(default_factory=list)
    # The linear layers that bitsandbytes can replace, and two lists of the modules that transformers exempts.
    plain_linear: list[str] = field(default_factory=list)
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
        """Return whether a tensor is stored as (in, out), where a linear layer's weight is (out, in).

        Tied tensors must be rounded alike, so an embedding that is also the head counts as a linear layer.
        """
        kind = self.modules.get(placement.parameter.rpartition(".")[0])
        if kind == "embedding":
            return len(self.tied_with(placement.parameter)) == 1
        return (kind in ("conv1d", "transposed")) != placement.transposed

    def tied_with(self, parameter: str) -> list[str]:
        """Return all the names of a parameter, including the given one."""
        return next((group for group in self.ties if parameter in group), [parameter])


def is_multimodal(config: Mapping[str, Any]) -> bool:
    """Return whether the config has a part for images or sound."""
    return any(isinstance(config.get(f"{part}_config"), dict) for part in ("vision", "audio", "thinker", "visual"))
