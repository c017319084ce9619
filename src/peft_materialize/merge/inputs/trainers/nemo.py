"""Automodel, which saves into `model/`, and NeMo-RL, which has it do so below `policy/weights/`."""

import re

from peft_materialize.common.files.text import CONFIG_LIMIT
from peft_materialize.common.locations.location import Subfolder

from .format import Prompt, TrainerFormat

_SETTINGS = "config.yaml"
_WEIGHTS, _TOKENIZER = "policy/weights", "policy/tokenizer"
_MODEL = f"{_WEIGHTS}/model"


def read_prompt(folder: Subfolder) -> Prompt | None:
    """NeMo-RL's settings name a file on the training machine."""
    if not {_SETTINGS, "training_info.json"} <= {*folder.files} or not (file := folder.peek(_SETTINGS)):
        return None
    settings = file.read(0, min(file.size, CONFIG_LIMIT)).decode(errors="replace")
    named = re.search(r"(?m)^ *system_prompt(?:_file)?: +(?!null\b|~)(\S.*)$", settings)
    return Prompt(file.label, not_served=f"the system prompt {named[1]:.80}") if named else None


FORMAT = TrainerFormat(
    adapter_places={"model": ("model",), _MODEL: (_TOKENIZER, _MODEL)},
    model_places={
        "model": ("model",),
        "consolidated": ("consolidated",),
        "model/consolidated": ("model/consolidated",),
        f"{_MODEL}/consolidated": (_TOKENIZER, f"{_MODEL}/consolidated"),
    },
    shard_places={
        "model": ("model/.hf_metadata",),
        _MODEL: (_TOKENIZER, f"{_MODEL}/.hf_metadata"),
        _WEIGHTS: (_TOKENIZER,),
    },
    step_names=(r"epoch_\d+_step_(\d+)",),
    harmless=(
        r"(automodel_peft_config|training_info|losses|fqn_to_\w+)\.json",
        r"(step_scheduler|train_dataloader)\.pt|(optim|rng|dataloader)/",
    ),
    read_prompt=read_prompt,
)
