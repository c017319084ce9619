"""DeepSpeed. It saves into a folder that is named after a tag, which `sharded.zero_folder` finds."""

from peft_materialize.common.locations.location import Subfolder
from peft_materialize.merge.inputs.roles import Role

from .trainer import Trainer, holds

_OWN_FILES = r"global_step_?\d+/|latest|.*mp_rank_\d+_(model|optim)_states\.pt"


def detect(folder: Subfolder) -> bool:
    return holds(folder, _OWN_FILES)


TRAINER = Trainer("DeepSpeed", detect, files={_OWN_FILES: Role.TRAINING_STATE}, step_names=(r"global_step(\d+)",))
