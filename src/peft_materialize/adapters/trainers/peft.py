"""PEFT itself, and transformers' Trainer and TRL, which save through it."""

import re
from collections.abc import Iterator

from ...checkpoints.base import CONFIG
from ...errors import MaterializeError
from ...findings import finding
from ...sources.location import LocalFolder, Subfolder
from ...storage.text import CONFIG_LIMIT
from ..record import RECORD
from .format import RunFacts, TrainerFormat

ARGUMENTS = "training_args.bin"  # in each folder that Trainer saves
_HINTS = re.compile(rb"paged_(adamw|lion|ademamix)\w*?(8|32)bit|BitsAndBytesConfig")
_LORA_FIELDS = (
    "task_type", "peft_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode",
    "r", "target_modules", "exclude_modules", "lora_alpha", "lora_dropout", "fan_in_fan_out", "bias", "use_rslora",
    "modules_to_save", "init_lora_weights", "layers_to_transform", "layers_pattern", "rank_pattern", "alpha_pattern",
    "megatron_config", "megatron_core", "trainable_token_indices", "token_indices", "init_weights", "loftq_config",
    "eva_config", "corda_config", "astra_config", "lora_ga_config", "use_dora", "qalora_group_size", "lora_bias",
    "target_parameters", "ensure_weight_tying", "runtime_config", "merge_weights",
)  # fmt: skip


def read_run(folder: Subfolder, facts: RunFacts) -> Iterator[str]:
    if RECORD in folder.files:
        facts.record = folder.open(RECORD)
        yield RECORD
    if CONFIG in folder.files:
        file = folder.open(CONFIG)
        try:
            facts.config, facts.config_label = file.read_object(), file.label
        except MaterializeError as error:
            message = f"{error.message}, so the run's settings were not compared with the base's"
            facts.findings.append(finding("unreadable-settings", message))
        yield CONFIG
    if ARGUMENTS in folder.files and isinstance(folder.location, LocalFolder):
        file = folder.open(ARGUMENTS)  # a pickle, which is searched and never loaded
        if hint := _HINTS.search(file.read(0, min(file.size, CONFIG_LIMIT))):
            facts.quantization_hints.append(f"its {ARGUMENTS} names {hint[0].decode()}")
    if "README.md" in folder.files and isinstance(folder.location, LocalFolder):
        file = folder.open("README.md")  # PEFT up to 0.6 listed the settings of bitsandbytes there
        if hint := re.search(rb"(?m)^- load_in_[48]bit: True", file.read(0, min(file.size, 1 << 16))):
            facts.quantization_hints.append(f"its README.md says {hint[0][2:].decode()}")


FORMAT = TrainerFormat(
    weights=("adapter_model.safetensors", "adapter_model.bin"),
    homes={"": ("",)},
    harmless=(
        r"training_args\.(bin|json)|trainer_state\.json|(optimizer|scheduler|scaler|rng_state|random_states|sampler).*",
        r"(checkpoint-\d+|tmp-checkpoint-\d+|last-checkpoint|runs|wandb|mlruns|completions)/",
        r"ref(erence)?/",  # DPO's and GRPO's copy of the adapter that they started from
        r"global_step_?\d+/|latest|pytorch_model_fsdp(_\d+)?(/|\.bin)",  # DeepSpeed's and FSDP's own state
    ),
    fields=_LORA_FIELDS,
    read_run=read_run,
)
