"""prime-rl. Under `weights/`, a LoRA run's step has the frozen model, with the adapter in a folder inside it."""

from peft_materialize.common.locations.location import Subfolder
from peft_materialize.merge.inputs.roles import Role

from .trainer import Trainer, holds


def detect(folder: Subfolder) -> bool:
    return holds(folder, "STABLE|orchestrator/")


TRAINER = Trainer(
    "prime-rl",
    detect,
    files={"STABLE|(trainer|orchestrator)/": Role.TRAINING_STATE},
    adapter_places={"lora_adapters": ("", "lora_adapters")},
    model_places={"weight": ("weight",)},
    shard_places={"trainer": ()},
    step_names=(r"step_(\d+)",),
    run_folders=("weights", "checkpoints", "broadcasts"),
    end_marks=("STABLE",),
)
