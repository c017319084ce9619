"""OpenRLHF. Beside DeepSpeed's `global_stepN`, it saves a transformers or PEFT folder if it is asked to."""

from peft_materialize.common.locations.location import Subfolder
from peft_materialize.merge.inputs.roles import Role

from .trainer import Trainer, holds

_OWN_FOLDERS = r"(best_)?global_step\d+_hf/|best_global_step\d+/|_(actor|critic)/"


def detect(folder: Subfolder) -> bool:
    return holds(folder, _OWN_FOLDERS)


TRAINER = Trainer(
    "OpenRLHF",
    detect,
    files={_OWN_FOLDERS: Role.TRAINING_STATE},
    step_names=(r"global_step(\d+)_hf",),
    run_folders=("_actor",),
)
