"""verl. Its merger, its FSDP checkpoints and its Megatron ones each keep the adapter elsewhere."""

from .format import Config, TrainerFormat

LORA_META = "lora_train_meta.json"  # beside FSDP's shards, in place of an adapter_config.json
_PLACES = {
    "lora_adapter": ("", "huggingface", "lora_adapter"),
    "model/huggingface/adapter": ("model/huggingface", "model/huggingface/adapter"),
    "huggingface/adapter": ("huggingface", "huggingface/adapter"),
}


def rewrite_config(config: Config, label: str) -> Config:
    return {"peft_type": "LORA"} | config if label.endswith(LORA_META) else config


FORMAT = TrainerFormat(
    adapter_places=_PLACES
    | {f"actor/{place}": tuple(f"actor/{one}".rstrip("/") for one in around) for place, around in _PLACES.items()},
    # It saves a gathered copy if it is asked to.
    model_places={
        place: (place,)
        for place in ("huggingface", "model/huggingface", "actor/huggingface", "actor/model/huggingface")
    },
    shard_places={"actor": ("actor", "actor/huggingface")},
    step_names=(r"global_step_(\d+)",),
    last_step_file="latest_checkpointed_iteration.txt",
    rewrite_config=rewrite_config,
    harmless=(
        r"(model|optim|extra_state)_world_size_\d+_rank_\d+\.pt|data(_\d+)?\.pt|dist_ckpt/",
        r"(fsdp_config|lora_train_meta|transformer_config|ckpt_contents)\.json",
    ),
)
