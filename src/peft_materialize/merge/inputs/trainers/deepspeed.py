"""DeepSpeed. It saves into a folder that is named after a tag, and notes the last tag in the file `latest`."""

import re

from peft_materialize.common.locations.location import Subfolder

from .format import TrainerFormat

LATEST = "latest"
_TAG = r"global_step_?(\d+)"


def tag_folder(checkpoint: Subfolder) -> Subfolder | None:
    tags = [name for name in checkpoint.folders if re.fullmatch(_TAG, name)]
    if len(tags) != 1 and LATEST in checkpoint.files and (file := checkpoint.peek(LATEST)):
        named = file.read(0, min(file.size, 256)).decode(errors="replace").strip()
        tags = [name for name in checkpoint.folders if name == named]
    return checkpoint / tags[0] if len(tags) == 1 else None


FORMAT = TrainerFormat(
    harmless=(rf"{_TAG}/|{LATEST}|.*mp_rank_\d+_(model|optim)_states\.pt",),
    step_names=(r"global_step(\d+)",),
)
