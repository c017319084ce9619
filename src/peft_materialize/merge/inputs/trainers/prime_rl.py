"""prime-rl. Under `weights/`, a LoRA run's step has the frozen model, with the adapter in a folder inside it."""

from .format import TrainerFormat

FORMAT = TrainerFormat(
    adapter_places={"lora_adapters": ("", "lora_adapters")},
    model_places={"weight": ("weight",)},
    shard_places={"trainer": ()},
    step_names=(r"step_(\d+)",),
    run_folders=("weights", "checkpoints", "broadcasts"),
    harmless=(r"STABLE|(trainer|orchestrator)/",),
    end_marks=("STABLE",),
)
