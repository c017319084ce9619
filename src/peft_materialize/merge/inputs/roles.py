"""What a file in a checkpoint is for, as far as its name tells."""

import re

from .trainers import TRAINERS

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = tuple(name for trainer in TRAINERS for name in trainer.weights)
# A whole model is mostly in shards. A single file by such a name is told from a part of one by its content.
MODEL_COPY = re.compile(r"((ft-|hf_)?model|pytorch_model)\.(safetensors|bin)")
# What no loader reads: words, pictures, logs, scripts, scores, and second copies of the whole model.
_HARMLESS = re.compile(
    "|".join([
        r"\..*|(?i:readme|licen[sc]e|notice|thumbs\.db|desktop\.ini).*|events\.out\..*|__pycache__/",
        r".*\.(md|txt|pdf|html|ipynb|png|jpe?g|svg|gif|log|out|err|csv|tsv|jsonl|parquet|ya?ml|toml|sh|lock|gguf)",
        r"(?!modeling_).*\.py|.*(result|metric|eval|score|log|history|summary|predictions).*\.json",
        r"((ft-|hf_)?model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?|merge_manifest\.json",
        *(pattern for trainer in TRAINERS for pattern in trainer.harmless),
    ])
)  # fmt: skip
_OTHER_ADAPTER_WEIGHTS = re.compile("|".join(filter(None, (trainer.other_weights for trainer in TRAINERS))))
STEP_NAMES = tuple(re.compile(pattern, re.ASCII) for trainer in TRAINERS for pattern in trainer.step_names)


def is_harmless(name: str) -> bool:
    """A folder's name ends in a slash."""
    return bool(_HARMLESS.fullmatch(name))


def is_other_adapter_weights(name: str) -> bool:
    """Such as MLX-LM's numbered files, which share their folder's config."""
    return bool(_OTHER_ADAPTER_WEIGHTS.fullmatch(name))


def step_of(name: str) -> int | None:
    """The step of a checkpoint with this name. None if no trainer names one so."""
    return next((int(match[1]) for pattern in STEP_NAMES if (match := pattern.fullmatch(name))), None)


def is_shard_metadata(name: str) -> bool:
    """It describes a trainer's shards, and is no side file of the model."""
    return bool(re.fullmatch(r"(fsdp_config|fqn_to_\w+)\.json", name))
