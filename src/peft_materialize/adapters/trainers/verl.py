"""verl. Its merger, its FSDP checkpoints and its Megatron ones each keep the adapter elsewhere."""

from .format import Config, TrainerFormat

LORA_META = "lora_train_meta.json"  # beside FSDP's shards, in place of an adapter_config.json
_HOMES = {
    "lora_adapter": ("", "huggingface", "lora_adapter"),
    "model/huggingface/adapter": ("model/huggingface", "model/huggingface/adapter"),
    "huggingface/adapter": ("huggingface", "huggingface/adapter"),
}


def rewrite_config(config: Config, label: str) -> Config:
    return {"peft_type": "LORA"} | config if label.endswith(LORA_META) else config


FORMAT = TrainerFormat(
    homes=_HOMES
    | {f"actor/{home}": tuple(f"actor/{one}".rstrip("/") for one in around) for home, around in _HOMES.items()},
    rewrite_config=rewrite_config,
    harmless=(
        r"(model|optim|extra_state)_world_size_\d+_rank_\d+\.pt|data(_\d+)?\.pt|dist_ckpt/",
        r"(fsdp_config|lora_train_meta|transformer_config|ckpt_contents)\.json",
    ),
)
