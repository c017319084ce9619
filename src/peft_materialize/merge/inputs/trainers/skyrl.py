"""SkyRL. It saves as verl does, with `policy/` in place of `actor/`. An export is a plain folder there."""

from .format import TrainerFormat

FORMAT = TrainerFormat(
    adapter_places={"policy/lora_adapter": ("policy", "policy/huggingface", "policy/lora_adapter")},
    model_places={"policy": ("policy",)},
    shard_places={"policy": ("policy", "policy/huggingface")},
    last_step_file="latest_ckpt_global_step.txt",
    harmless=(r"trainer_state\.pt|fully_async_state\.pt",),
)
