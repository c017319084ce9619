"""The spec of a merge: a frozen value that holds all which decides the output.

A planner gets the spec and nothing else, and the key is the digest of the spec's contents. So the key cannot miss an
input. The spec refers to files, whose digests may arrive while the shards are already being written.
"""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from peft_materialize.common.files.contents import contents_of
from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.options.recipe import HowToRun, MergeOptions, Recipe
from peft_materialize.formats.architecture.configs import Config
from peft_materialize.formats.quantization.on_load import OnLoad
from peft_materialize.merge.inputs.adapters.files import AdapterFiles
from peft_materialize.merge.inputs.base import Base
from peft_materialize.merge.inputs.full_model import FullModel
from peft_materialize.merge.inputs.trainers.trainer import ImageLimits

# Stored keys call the default rounding "nearest".
_ROUNDING_IN_KEY = {"auto": "nearest", "nearest": "always nearest", "stochastic": "stochastic"}


class Spec(Protocol):
    """What the specs of all operations have in common."""

    @property
    def options(self) -> Any: ...

    @property
    def how(self) -> HowToRun: ...


@dataclass(frozen=True)
class InputSettings:
    """What a run's arguments did to the model's input. The fields are those of `RunFacts` and its `Prompt`."""

    system_prompt: str | None = None
    template_defaults: Config = field(default_factory=dict)
    response_prefix: str | None = None
    is_chatml: bool = False
    image_limits: ImageLimits | None = None


@dataclass(frozen=True)
class RunSettings:
    """What the training runs changed besides the tensors."""

    config: Config = field(default_factory=dict)  # fields that replace those of the base's config
    settings: Config = field(default_factory=dict)  # more fields, which are carried over if they change no shape
    added_tokens: tuple[str, ...] = ()
    input: InputSettings = field(default_factory=InputSettings)
    states_padding: bool = False  # whether the run's config has a pad id that its tokenizer does not have
    moved_base: bool = False  # whether the base's weights are those that the run saved
    unquantized: tuple[str, ...] | None = None  # the layers that --base-quantization skips, in place of the usual ones
    quantized_experts: str | None = None  # the kind in which fused experts are quantized too
    architectures: tuple[str, ...] | None = None  # a full model's real classes, where its config names a wrapper
    in_container: bool = False  # whether a full model is a part of the base, such as its text tower


@dataclass(frozen=True)
class AdapterSpec:
    """Adapters, applied to a base in order or combined."""

    base: Base
    adapters: tuple[AdapterFiles, ...]
    options: MergeOptions
    run: RunSettings = field(default_factory=RunSettings)
    how: HowToRun = field(default_factory=HowToRun)

    @functools.cached_property
    def loaded_base(self) -> Base:
        """The base as the trainer had it in memory."""
        kind = self.options.base_quantization
        on_load = OnLoad(kind, self.run.unquantized, self.run.quantized_experts) if kind else None
        return dataclasses.replace(
            self.base, on_load=on_load, is_moved=self.run.moved_base, trusts_code=self.how.trust_remote_code
        )

    def of_stages(self, *stages: int) -> "AdapterSpec":
        """Return the spec that applies some of the adapters, in order and at full strength."""
        options = dataclasses.replace(self.options, scale=(1.0,) * len(stages), combine=None, density=None)
        part = dataclasses.replace(self, adapters=tuple(self.adapters[stage] for stage in stages), options=options)
        vars(part)["loaded_base"] = self.loaded_base  # so that all parts share one set of tensors
        return part


@dataclass(frozen=True)
class FullModelSpec:
    """A full fine-tune. Its base has weights here only if the output takes values from them."""

    base: Base | None
    model: FullModel
    options: MergeOptions
    run: RunSettings = field(default_factory=RunSettings)
    how: HowToRun = field(default_factory=HowToRun)

    @functools.cached_property
    def loaded_model(self) -> FullModel:
        """The model, with its own code in reach if that may be run."""
        return dataclasses.replace(self.model, trusts_code=self.how.trust_remote_code)


@dataclass(frozen=True)
class BaseSpec:
    """A base alone."""

    base: Base
    adapters: tuple[()]
    options: MergeOptions
    tokenizer: Mapping[str, InputFile] = field(default_factory=dict)  # the files of --tokenizer
    how: HowToRun = field(default_factory=HowToRun)


def how_to_run(recipe: Recipe, model: Base) -> HowToRun:
    """Return those of the options for running that can change a bit of this model's merge."""
    has_code = "auto_map" in model.stored_config or any(name.endswith(".py") for name in model.side_files)
    return HowToRun(
        engine="transformers" if recipe.engine == "transformers" else "auto",
        device=recipe.device,
        device_map=recipe.device_map,
        max_memory=recipe.max_memory,
        trust_remote_code=recipe.trust_remote_code and has_code,
    )


def key_contents(spec: Spec) -> dict[str, Any]:
    """Return the spec as plain JSON, with a digest for each file. The key is the digest of this."""
    contents: dict[str, Any] = contents_of(spec)
    if isinstance(spec.options, MergeOptions):
        contents["options"]["rounding"] = _ROUNDING_IN_KEY[spec.options.rounding]
        contents["base"] = contents["base"] or {}
    return contents
