"""SkyRL. It saves as verl does, with `policy/` in place of `actor/`. An export is a plain folder there."""

from peft_materialize.common.locations.location import Subfolder
from peft_materialize.merge.inputs.roles import Role

from .trainer import Trainer, holds

_STATE = r"(trainer_state|fully_async_state)\.pt"


def detect(folder: Subfolder) -> bool:
    return holds(folder, _STATE)


TRAINER = Trainer(
    "SkyRL",
    detect,
    files={rf"{_STATE}|data\.pt": Role.TRAINING_STATE},
    adapter_places={"policy/lora_adapter": ("policy", "policy/huggingface", "policy/lora_adapter")},
    model_places={"policy": ("policy",)},
    shard_places={"policy": ("policy", "policy/huggingface")},
    last_step_file="latest_ckpt_global_step.txt",
)
