"""What one trainer's module declares, and the facts that it can read from a run's files."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.files.text import CONFIG_LIMIT
from peft_materialize.common.findings import Finding
from peft_materialize.common.locations.location import Subfolder
from peft_materialize.formats.tensors.sources import Tensors
from peft_materialize.merge.inputs.roles import Role

Config = dict[str, Any]
# The subfolder of a checkpoint that holds the weights -> the subfolders that hold its other files, the last winning.
Places = Mapping[str, tuple[str, ...]]
_CONTEXT_FIELDS = ("rope_scaling", "rope_parameters", "rope_theta", "max_position_embeddings")


@dataclass(frozen=True)
class Prompt:
    """What a trainer put around each sample because of its arguments, and saved in no chat template."""

    label: str = field(compare=False)  # the file that states it
    system: str | None = None  # "" if the run had none, even where the model's template has its own
    response_prefix: str | None = None  # the text that ended each prompt
    is_chat: bool = False  # whether a template in the trainer's own code formatted the samples
    is_chatml: bool = False  # whether that was plain ChatML
    not_served: str | None = None  # names a part that cannot be put into the output


@dataclass(frozen=True)
class ImageLimits:
    """The sizes between which a trainer kept each image, in pixels or in tokens."""

    max_pixels: int | None = None
    min_pixels: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None

    def __str__(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in vars(self).items() if value)


@dataclass(frozen=True)
class RunFacts:
    """What a run's files say about the model that was trained. An empty field means that they say nothing."""

    config: Config | None = None  # the whole config of the model in training
    config_label: str = ""
    # Takes the config of the base's language model, and returns the fields of it that the arguments set.
    config_changes: Callable[[Config], Config] | None = None
    quantization: Any = None  # a `quantization_config`
    quantized_base: str | None = None  # the stored base that `quantization` was read from
    quantization_hint: str | None = None  # a sign that the base may have been quantized
    quantization_proof: str | None = None  # shows that it was, without saying how
    quantized_experts: str | None = None  # how its fused experts were, as a value of --base-quantization
    earlier_adapters: tuple[str, ...] = ()  # the paths of those that were merged into the base before training
    added_tokens: tuple[str, ...] = ()
    moved_base: Subfolder | None = None  # holds the weights that the adapter was trained on, in place of the base's
    base_revision: str | None = None
    record: InputFile | None = None
    architecture: str = ""  # the class of the model in training, which only a record gives
    prompt: Prompt | None = None
    template_defaults: Config = field(default_factory=dict)  # variables of the chat template, such as enable_thinking
    image_limits: ImageLimits | None = None
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Dialect:
    """How a trainer's adapter files differ from PEFT's. Its marker lies inside those files."""

    # Takes adapter_config.json as it is stored, and the tensors by their keys, or none if only the config is read.
    detect: Callable[[Config, Tensors], bool]
    # Takes the stored config and its label, and returns the config in PEFT's terms.
    translate_config: Callable[[Config, str], Config] = lambda config, label: config
    translate_tensors: Callable[[Tensors], Tensors] = lambda tensors: tensors
    implied_config: Config = field(default_factory=dict)  # fields that its config leaves out


@dataclass(frozen=True)
class Trainer:
    """All that we know of one trainer. `read` and `files` apply only where `detect` finds its marker."""

    name: str
    detect: Callable[[Subfolder], bool] = lambda folder: False
    read: Callable[[Subfolder], RunFacts] = lambda folder: RunFacts()
    # Patterns for the names of its files -> their role. A folder's name ends in a slash.
    # Each file that `read` takes facts from must be RUN_SETTINGS, since only such a file shows that the folder
    # above a checkpoint is its run's.
    files: Mapping[str, Role] = field(default_factory=dict)

    # Where it stores weights. Finding them in a subfolder that is listed here counts as its marker too.
    adapter_names: tuple[str, ...] = ()  # its names for the adapter's weights file
    adapter_places: Places = field(default_factory=dict)
    model_places: Places = field(default_factory=dict)  # for a transformers folder
    shard_places: Places = field(default_factory=dict)

    # How it lays out a run.
    step_names: tuple[str, ...] = ()  # patterns for a checkpoint's name, with the step as their group
    run_folders: tuple[str, ...] = ()  # subfolders of a run that may hold the checkpoints
    end_marks: tuple[str, ...] = ()  # files that it writes last into a checkpoint
    last_step_file: str | None = None  # lies beside the checkpoints, and holds the last step that is complete
    list_steps: Callable[[Subfolder], dict[str, int]] = lambda run: {}  # reads its own list of checkpoints

    dialect: Dialect | None = None
    config_fields: tuple[str, ...] = ()  # its fields of adapter_config.json, which we act on or which change nothing

    def role_of(self, name: str) -> Role | None:
        """Return the role of one of this trainer's files, or None for any other name."""
        for pattern, role in self.files.items():
            if re.fullmatch(pattern, name):
                return role
        return None


def holds(folder: Subfolder, pattern: str) -> bool:
    """Return whether a folder has a file, or a subfolder with a slash after its name, that matches the pattern."""
    names = [*folder.files, *(f"{name}/" for name in folder.folders)]
    return any(re.fullmatch(pattern, name) for name in names)


def bytes_in(folder: Subfolder, name: str, limit: int = CONFIG_LIMIT) -> bytes:
    """Read the start of a file for a search. The result is empty if the file is not there, or is out of reach."""
    file = folder.peek(name)
    if file is None:
        return b""
    return file.read(0, min(file.size, limit))


def text_in(folder: Subfolder, name: str, limit: int = CONFIG_LIMIT) -> str:
    """Read the start of a text file for a search, as `bytes_in` does."""
    return bytes_in(folder, name, limit).decode("utf-8-sig", errors="replace")


def yaml_in(folder: Subfolder, name: str) -> Config | None:
    """Read a trainer's settings. The result is empty if the file is not there, and None if it is damaged."""
    return parse_yaml(bytes_in(folder, name)) if name in folder.files else {}


def parse_yaml(content: str | bytes) -> Config | None:
    """Return the mapping that a YAML document holds, or None if it holds none."""
    import yaml

    try:
        settings = yaml.safe_load(content)
    except (yaml.YAMLError, ValueError, RecursionError):
        return None
    return settings if isinstance(settings, dict) else None


def mapping(value: Any) -> Config:
    """Return a setting that should be a mapping, or an empty one if it is unset."""
    return {str(key): item for key, item in value.items()} if isinstance(value, dict) else {}


def image_limits(*limits: Any) -> ImageLimits | None:
    """Take the fields of `ImageLimits` in order, each as a number, as text, or unset. Return None if none is set."""
    numbers = [int(limit) if re.fullmatch(r"[1-9][0-9]{0,11}", str(limit)) else None for limit in limits]
    return ImageLimits(*numbers) if any(numbers) else None


def stated_changes(overrides: Any) -> Callable[[Config], Config] | None:
    """Return `RunFacts.config_changes` for arguments that give the fields of the context as a config has them."""
    changes = {name: value for name, value in mapping(overrides).items() if name in _CONTEXT_FIELDS and value}
    return (lambda text: changes) if changes else None
