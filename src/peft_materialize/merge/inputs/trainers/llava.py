"""LLaVA and its forks, and LongLoRA. They save the weights that they trained whole in a file beside the adapter."""

from peft_materialize.common.locations.location import Subfolder
from peft_materialize.merge.inputs.roles import Role

from .trainer import Trainer, holds

_TRAINED_WEIGHTS = r"(non_lora_trainables|non_lora_state_dict|mm_projector|trainable_params)\.bin"


def detect(folder: Subfolder) -> bool:
    return holds(folder, _TRAINED_WEIGHTS)


TRAINER = Trainer("LLaVA or LongLoRA", detect, files={_TRAINED_WEIGHTS: Role.EXTRA_WEIGHTS})
