"""What a trainer's format can say about a checkpoint."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.findings import Finding
from peft_materialize.common.locations.location import Subfolder
from peft_materialize.formats.tensors.sources import Source, Tensors

Config = dict[str, Any]


Places = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True)
class Prompt:
    """What a trainer put around each sample, by its arguments, and saved in no chat template."""

    label: str
    system: str | None = None
    not_served: str | None = None  # names a part that cannot be put into the output
    is_chat: bool = False


@dataclass
class RunFacts:
    """What the files beside an adapter say of the model that was trained."""

    config: Config | None = None  # the live model's, whole
    config_label: str = ""
    text_changes: Config = field(default_factory=dict)  # where only some fields of its language model are known
    quantization: Any = None  # a quantization_config
    quantized_base: str | None = None  # the stored base that `quantization` was read from
    quantization_hints: list[str] = field(default_factory=list)
    quantization_proof: str | None = None  # that it was quantized, where the kind is not stated
    added_tokens: list[str] = field(default_factory=list)
    modules: dict[str, InputFile] = field(default_factory=dict)  # files of further layers, which go into the output
    moved_base: str | None = None  # the subfolder that holds the weights which the adapter was trained on
    base_revision: str | None = None
    record: InputFile | None = None
    architecture: str = ""  # the live model's class, where a record gives it
    prompt: Prompt | None = None
    extra_weights: list[tuple[Subfolder, str]] = field(default_factory=list)  # or copies of the whole model
    judged: list[InputFile] = field(default_factory=list)  # the files of tensors whose content gave them their role
    unused: list[tuple[str, str]] = field(default_factory=list)  # each one's folder and name
    findings: list[Finding] = field(default_factory=list)


@dataclass(frozen=True)
class TrainerFormat:
    """Checkpoints seldom name their trainer, so every format is asked, and each leaves alone what is not its own."""

    weights: tuple[str, ...] = ()  # its names for the adapter's weights file
    other_weights: str | None = None  # a pattern for files that are such weights when they are named
    # The folder of a checkpoint that holds the weights -> those that hold its other files, the last one winning.
    adapter_places: Places = field(default_factory=dict)
    model_places: Places = field(default_factory=dict)  # for a transformers folder
    shard_places: Places = field(default_factory=dict)
    step_names: tuple[str, ...] = ()  # patterns for a checkpoint's name, with the step as their group
    run_folders: tuple[str, ...] = ()  # of a run's folder, which may hold the checkpoints
    end_marks: tuple[str, ...] = ()  # files that it writes last into a checkpoint
    last_step_file: str | None = None  # beside the checkpoints, with the step of the last one that is complete
    harmless: tuple[str, ...] = ()  # patterns for files and folders/ that say nothing of the model
    fields: tuple[str, ...] = ()  # of adapter_config.json, which it acts on or which change nothing
    # Notes what a folder's files say, and returns the names of those that it has used.
    read_run: Callable[[Subfolder, RunFacts], Iterable[str]] = lambda folder, facts: ()
    read_prompt: Callable[[Subfolder], Prompt | None] = lambda folder: None
    # Into PEFT's terms. The tensors' hooks get adapter_config.json as it is stored.
    rewrite_config: Callable[[Config, str], Config] = lambda config, label: config
    rewrite_key: Callable[[str, Source, Config], tuple[str, Source]] = lambda key, source, config: (key, source)
    rewrite_tensors: Callable[[Tensors, Config], Tensors] = lambda tensors, config: tensors
    # Fields that its config leaves out, and that the tensors show.
    implied_config: Callable[[Tensors, Config], Config] = lambda tensors, config: {}
