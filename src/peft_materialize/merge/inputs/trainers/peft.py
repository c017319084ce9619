"""PEFT itself, and transformers' Trainer and TRL, which save through it. This is the fallback for any checkpoint."""

import ast
import dataclasses
import re

from peft_materialize.common.errors import Cancelled, EnvironmentFailure
from peft_materialize.common.locations.location import Subfolder
from peft_materialize.common.locations.side_files import CARD
from peft_materialize.formats.tensors.pickles import StandIn, read_saved
from peft_materialize.merge.inputs.roles import NEW_EMBEDDINGS, TRAINER_ARGUMENTS, Role

from .trainer import Config, RunFacts, Trainer, bytes_in, mapping, stated_changes, text_in

_QLORA_SIGNS = re.compile(rb"paged_(adamw|lion|ademamix)\w*?(8|32)bit|BitsAndBytesConfig")
_LORA_FIELDS = (
    "task_type", "peft_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode",
    "r", "target_modules", "exclude_modules", "lora_alpha", "lora_dropout", "fan_in_fan_out", "bias", "use_rslora",
    "modules_to_save", "init_lora_weights", "layers_to_transform", "layers_pattern", "rank_pattern", "alpha_pattern",
    "megatron_config", "megatron_core", "trainable_token_indices", "token_indices", "init_weights", "loftq_config",
    "eva_config", "corda_config", "astra_config", "lora_ga_config", "use_dora", "qalora_group_size", "lora_bias",
    "target_parameters", "ensure_weight_tying", "runtime_config", "merge_weights",
)  # fmt: skip


def detect(folder: Subfolder) -> bool:
    return True


def read(folder: Subfolder) -> RunFacts:
    """TRL's arguments say how the base was loaded, if TRL loaded it and not the user's script."""
    arguments = _arguments(folder)
    loading = mapping(arguments.get("model_init_kwargs"))
    revision = loading.get("revision")
    traces = _traces_of_quantization(folder)
    return dataclasses.replace(
        traces,
        config_changes=stated_changes(loading),
        quantization=_quantization(loading.get("quantization_config")) or traces.quantization,
        base_revision=revision if isinstance(revision, str) and revision != "main" else None,
        template_defaults=mapping(arguments.get("chat_template_kwargs")),
    )


def _arguments(folder: Subfolder) -> Config:
    """Return the fields of training_args.bin, without running any code that it names."""
    file = folder.peek(TRAINER_ARGUMENTS)
    if file is None:
        return {}
    try:
        saved = read_saved(file, 0, file.size, any_class=True)
    except (Cancelled, EnvironmentFailure):
        raise
    except Exception:  # it may hold any object of the user's, and unpickling raises whatever that leads to
        return {}
    return mapping(saved.state) if isinstance(saved, StandIn) else {}


def _quantization(stated: object) -> Config:
    """Return a pickled `BitsAndBytesConfig` as a config file would have it."""
    fields = mapping(stated.state if isinstance(stated, StandIn) else stated)
    settings = {name.lstrip("_"): value for name, value in fields.items() if not isinstance(value, StandIn)}
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return settings | {"quant_method": "bitsandbytes"}
    return {}


def _traces_of_quantization(folder: Subfolder) -> RunFacts:
    """A script that loads the base itself leaves no more than traces of how it did."""
    sign = _QLORA_SIGNS.search(bytes_in(folder, TRAINER_ARGUMENTS))
    hint = f"its {TRAINER_ARGUMENTS} names {sign[0].decode()}" if sign else None
    card = text_in(folder, CARD)
    settings = _settings_in_card(card)
    states_4_bits = settings.get("load_in_4bit") is True and "bnb_4bit_quant_type" in settings
    if states_4_bits or settings.get("load_in_8bit") is True:
        return RunFacts(quantization=settings | {"quant_method": "bitsandbytes"}, quantization_hint=hint)
    line = re.search(r"(?m)^- (load_in_[48]bit: True)", card)
    proof = f"its {CARD} says {line[1]}" if line else None
    return RunFacts(quantization_proof=proof, quantization_hint=hint)


def _settings_in_card(card: str) -> Config:
    """PEFT up to 0.6 listed the settings of bitsandbytes in its card, as Python prints them, the newest first."""
    listed = re.search(r"`bitsandbytes` quantization config was used during training:\s*((?:- \w+: .*\s?)+)", card)
    if not listed:
        return {}
    settings: Config = {}
    for name, text in re.findall(r"- (\w+): (.*\S)", listed[1]):
        try:
            settings[name] = ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            settings[name] = text
    return settings


TRAINER = Trainer(
    "PEFT or Trainer",
    detect,
    read,
    files={
        re.escape(NEW_EMBEDDINGS): Role.EXTRA_WEIGHTS,
        r"training_args\.bin": Role.RUN_SETTINGS,
        r"(training_args|trainer_state)\.json|pytorch_model_fsdp(_\d+)?(/|\.bin)": Role.TRAINING_STATE,
        r"(optimizer|scheduler|scaler|rng_state|random_states|sampler).*": Role.TRAINING_STATE,
        r"(checkpoint-\d+|tmp-checkpoint-\d+|last-checkpoint|runs|wandb|mlruns|completions)/": Role.UNRELATED,
        r"ref(erence)?/": Role.OTHER_ADAPTER,  # DPO's and GRPO's copy of the adapter that they started from
    },
    adapter_names=("adapter_model.safetensors", "adapter_model.bin"),
    adapter_places={"": ("",)},
    model_places={"": ("",)},
    shard_places={"": ("", "huggingface", ".hf_metadata"), "pytorch_model_fsdp_0": ("",)},
    step_names=(r"checkpoint-(\d+)",),
    config_fields=_LORA_FIELDS,
)
