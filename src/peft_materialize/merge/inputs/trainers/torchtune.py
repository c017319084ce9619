"""torchtune. Its config has four fields, and says nothing of DoRA."""

from typing import Any

from peft_materialize.formats.tensors.sources import Tensors

from .format import TrainerFormat


def implied_config(tensors: Tensors, config: dict[str, Any]) -> dict[str, Any]:
    has_magnitudes = any(key.endswith(".lora_magnitude_vector") for key in tensors)
    return {"use_dora": True} if has_magnitudes and "use_dora" not in config else {}


FORMAT = TrainerFormat(
    harmless=(r"(adapter_model|adapter_\d+|recipe_state)\.pt|original_repo_id\.json|(recipe_state|original)/",),
    step_names=(r"epoch_(\d+)",),  # or step_N, as prime-rl has it
    implied_config=implied_config,
)
