"""verl. Its merger, its FSDP checkpoints and its Megatron ones each keep the adapter in another place."""

from peft_materialize.common.locations.location import Subfolder
from peft_materialize.merge.inputs.roles import Role

from .trainer import Trainer, holds

_OWN_FILES = (
    r"(model|optim|extra_state)_world_size_\d+_rank_\d+\.pt|(fsdp_config|transformer_config|ckpt_contents)\.json"
)
_LORA_META = r"lora_train_meta\.json"  # lies beside FSDP's shards, in place of an adapter_config.json
_BELOW_ACTOR = {
    "lora_adapter": ("", "huggingface", "lora_adapter"),
    "model/huggingface/adapter": ("model/huggingface", "model/huggingface/adapter"),
    "huggingface/adapter": ("huggingface", "huggingface/adapter"),
}
_BELOW_STEP = {
    f"actor/{place}": tuple(f"actor/{side}".rstrip("/") for side in sides) for place, sides in _BELOW_ACTOR.items()
}
# It saves a gathered copy of the model in one of these, if it is asked to.
_GATHERED = ("huggingface", "model/huggingface", "actor/huggingface", "actor/model/huggingface")


def detect(folder: Subfolder) -> bool:
    return holds(folder, f"{_OWN_FILES}|{_LORA_META}")


TRAINER = Trainer(
    "verl",
    detect,
    files={_LORA_META: Role.ADAPTER_CONFIG, rf"{_OWN_FILES}|data(_\d+)?\.pt|dist_ckpt/": Role.TRAINING_STATE},
    adapter_places=_BELOW_ACTOR | _BELOW_STEP,
    model_places={place: (place,) for place in _GATHERED},
    shard_places={"actor": ("actor", "actor/huggingface")},
    step_names=(r"global_step_(\d+)",),
    last_step_file="latest_checkpointed_iteration.txt",
)
