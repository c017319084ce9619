"""One module for each trainer, and the tables that the rest of the code reads in their place.

To add a trainer, write a module with a `TRAINER`, as `trainer.py` describes. Then import it below, and list it in
`_MODULES`. `nemo.py` is a short example.
"""

import re

from peft_materialize.common.locations.location import Subfolder

from . import (
    axolotl,
    deepspeed,
    live_config,
    llama_factory,
    llava,
    mlx,
    nemo,
    openrlhf,
    peft,
    prime_rl,
    skyrl,
    swift,
    tinker,
    torchtune,
    unsloth,
    verl,
)

# The first storage layout that matches says where the weights are.
_MODULES = (
    peft, live_config, verl, skyrl, openrlhf, deepspeed, nemo, prime_rl, axolotl, llama_factory, llava, swift,
    torchtune, mlx, tinker, unsloth,
)  # fmt: skip
TRAINERS = tuple(module.TRAINER for module in _MODULES)

ADAPTER_WEIGHTS = tuple(name for trainer in TRAINERS for name in trainer.adapter_names)
ADAPTER_PLACES = {place: sides for trainer in TRAINERS for place, sides in trainer.adapter_places.items()}
MODEL_PLACES = {place: sides for trainer in TRAINERS for place, sides in trainer.model_places.items()}
SHARD_PLACES = {place: sides for trainer in TRAINERS for place, sides in trainer.shard_places.items()}
DIALECTS = tuple(trainer.dialect for trainer in TRAINERS if trainer.dialect)
CONFIG_FIELDS = frozenset(name for trainer in TRAINERS for name in trainer.config_fields)

STEP_NAMES = tuple(re.compile(pattern, re.ASCII) for trainer in TRAINERS for pattern in trainer.step_names)
RUN_FOLDERS = tuple(name for trainer in TRAINERS for name in trainer.run_folders)
END_MARKS = tuple(name for trainer in TRAINERS for name in trainer.end_marks)
LAST_STEP_FILES = tuple(trainer.last_step_file for trainer in TRAINERS if trainer.last_step_file)


def step_of(name: str) -> int | None:
    """Return the step of a checkpoint with this name, or None if no trainer names one so."""
    for pattern in STEP_NAMES:
        match = pattern.fullmatch(name)
        if match:
            return int(match[1])
    return None


def listed_steps(run: Subfolder) -> dict[str, int]:
    """Return the step of each checkpoint that a trainer has listed in a file of the run's folder."""
    return {name: step for trainer in TRAINERS for name, step in trainer.list_steps(run).items()}
