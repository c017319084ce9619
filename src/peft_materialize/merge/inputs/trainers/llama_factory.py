"""LLaMA-Factory, and TRL's older PPO, which keep a value head outside the adapter."""

from peft_materialize.common.locations.location import Subfolder
from peft_materialize.merge.inputs.roles import Role

from .trainer import Trainer, holds

_VALUE_HEAD = r"value_head\.(safetensors|bin)"


def detect(folder: Subfolder) -> bool:
    return holds(folder, _VALUE_HEAD)


TRAINER = Trainer("LLaMA-Factory", detect, files={_VALUE_HEAD: Role.VALUE_HEAD})
