"""PEFT itself, and transformers' Trainer and TRL, which save through it."""

import ast
import re
from collections.abc import Iterator

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.text import CONFIG_LIMIT
from peft_materialize.common.findings import finding
from peft_materialize.common.locations.location import Subfolder
from peft_materialize.merge.inputs.base import CONFIG

from .format import Config, RunFacts, TrainerFormat

ARGUMENTS = "training_args.bin"  # in each folder that Trainer saves
TRAINED_WEIGHTS = "materialize_weights.safetensors"  # our callback saves there what PEFT leaves out
_HINTS = re.compile(rb"paged_(adamw|lion|ademamix)\w*?(8|32)bit|BitsAndBytesConfig")
_LORA_FIELDS = (
    "task_type", "peft_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode",
    "r", "target_modules", "exclude_modules", "lora_alpha", "lora_dropout", "fan_in_fan_out", "bias", "use_rslora",
    "modules_to_save", "init_lora_weights", "layers_to_transform", "layers_pattern", "rank_pattern", "alpha_pattern",
    "megatron_config", "megatron_core", "trainable_token_indices", "token_indices", "init_weights", "loftq_config",
    "eva_config", "corda_config", "astra_config", "lora_ga_config", "use_dora", "qalora_group_size", "lora_bias",
    "target_parameters", "ensure_weight_tying", "runtime_config", "merge_weights",
)  # fmt: skip


def _listed_settings(card: str) -> Config:
    """PEFT up to 0.6 listed the settings of bitsandbytes in its README.md, as Python prints them, the newest first."""
    listed = re.search(r"`bitsandbytes` quantization config was used during training:\s*((?:- \w+: .*\s?)+)", card)
    settings: Config = {}
    for name, text in re.findall(r"- (\w+): (.*\S)", listed[1] if listed else ""):
        try:
            settings[name] = ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            settings[name] = text
    return settings


def read_run(folder: Subfolder, facts: RunFacts) -> Iterator[str]:
    if CONFIG in folder.files:
        file = folder.open(CONFIG)
        try:
            facts.config, facts.config_label = file.read_object(), file.label
        except MaterializeError as error:
            message = f"{error.message}, so the run's settings were not compared with the base's"
            facts.findings.append(finding("unreadable-settings", message))
        yield CONFIG
    pickled = folder.peek(ARGUMENTS) if ARGUMENTS in folder.files else None
    if pickled and (hint := _HINTS.search(pickled.read(0, min(pickled.size, CONFIG_LIMIT)))):
        facts.quantization_hints.append(f"its {ARGUMENTS} names {hint[0].decode()}")
    if "README.md" in folder.files and (card := folder.peek("README.md")):
        text = card.read(0, min(card.size, 1 << 16)).decode(errors="replace")
        settings = _listed_settings(text)
        if settings.get("load_in_8bit") is True or (
            settings.get("load_in_4bit") is True and "bnb_4bit_quant_type" in settings
        ):
            facts.quantization = settings | {"quant_method": "bitsandbytes"}
        elif said := re.search(r"(?m)^- (load_in_[48]bit: True)", text):
            facts.quantization_proof = f"its README.md says {said[1]}"


FORMAT = TrainerFormat(
    weights=("adapter_model.safetensors", "adapter_model.bin"),
    adapter_places={"": ("",)},
    model_places={"": ("",)},
    shard_places={"": ("", "huggingface", ".hf_metadata"), "pytorch_model_fsdp_0": ("",)},
    step_names=(r"checkpoint-(\d+)",),
    harmless=(
        r"training_args\.(bin|json)|trainer_state\.json|(optimizer|scheduler|scaler|rng_state|random_states|sampler).*",
        r"(checkpoint-\d+|tmp-checkpoint-\d+|last-checkpoint|runs|wandb|mlruns|completions)/",
        r"ref(erence)?/",  # DPO's and GRPO's copy of the adapter that they started from
        r"pytorch_model_fsdp(_\d+)?(/|\.bin)",  # FSDP's own state
        r"materialize_record\.(json|pending)",
    ),
    fields=_LORA_FIELDS,
    read_run=read_run,
)
