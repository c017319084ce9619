"""Automodel, which saves into `model/`, and NeMo-RL, which has it do so below `policy/weights/`."""

import re

from peft_materialize.common.locations.location import Subfolder
from peft_materialize.merge.inputs.roles import Role

from .trainer import Prompt, RunFacts, Trainer, holds, text_in

_SETTINGS = "config.yaml"
_TRAINING_INFO = "training_info.json"
_WEIGHTS = "policy/weights"
_TOKENIZER = "policy/tokenizer"
_MODEL = f"{_WEIGHTS}/model"


def detect(folder: Subfolder) -> bool:
    return holds(folder, r"(automodel_peft_config|training_info|fqn_to_\w+)\.json|step_scheduler\.pt")


def read(folder: Subfolder) -> RunFacts:
    """NeMo-RL's settings name the system prompt by a file on the training machine."""
    if _TRAINING_INFO not in folder.files:
        return RunFacts()
    named = re.search(r"(?m)^ *system_prompt(?:_file)?: +(?!null\b|~)(\S.*)$", text_in(folder, _SETTINGS))
    if not named:
        return RunFacts()
    return RunFacts(prompt=Prompt(f"{folder.label}/{_SETTINGS}", not_served=f"the system prompt {named[1]:.80}"))


TRAINER = Trainer(
    "NeMo",
    detect,
    read,
    files={
        r"config\.yaml": Role.RUN_SETTINGS,
        r"(automodel_peft_config|training_info|losses|fqn_to_\w+)\.json": Role.TRAINING_STATE,
        r"(step_scheduler|train_dataloader)\.pt|(optim|rng|dataloader)/": Role.TRAINING_STATE,
    },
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
)
