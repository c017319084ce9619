"""torchtune. Its adapter config has four fields, and says nothing of DoRA."""

from peft_materialize.common.locations.location import Subfolder
from peft_materialize.formats.tensors.sources import Tensors
from peft_materialize.merge.inputs.roles import Role

from .trainer import Config, Dialect, Trainer, holds

_NATIVE_ADAPTER = r"(adapter_model|adapter_\d+)\.pt"
_STATE = r"recipe_state(\.pt|/)|original_repo_id\.json"


def detect(folder: Subfolder) -> bool:
    return holds(folder, f"{_NATIVE_ADAPTER}|{_STATE}")


def _is_its_dora(config: Config, tensors: Tensors) -> bool:
    return "use_dora" not in config and any(key.endswith(".lora_magnitude_vector") for key in tensors)


TRAINER = Trainer(
    "torchtune",
    detect,
    files={f"{_NATIVE_ADAPTER}|original/": Role.COPY, _STATE: Role.TRAINING_STATE},
    step_names=(r"epoch_(\d+)",),  # or step_N, as prime-rl has it
    dialect=Dialect(_is_its_dora, implied_config={"use_dora": True}),
)
