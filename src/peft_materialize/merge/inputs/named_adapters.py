"""PEFT saves an adapter that has a name in a subfolder of the checkpoint. Which of them was trained?"""

import re
from contextlib import suppress

from peft_materialize.common.errors import Cancelled, EnvironmentFailure
from peft_materialize.common.locations.location import Subfolder
from peft_materialize.formats.tensors.files import load_pickle

from .roles import ADAPTER_CONFIG, ADAPTER_WEIGHTS, step_of
from .trainers.peft import ARGUMENTS

_NOT_THE_POLICY = re.compile(r"(?i)(.*[-_.])?(ref|reference|critic|value|reward|teacher)([-_.].*)?")


def is_policy_name(name: str) -> bool:
    return not _NOT_THE_POLICY.fullmatch(name)


def named_adapters(checkpoint: Subfolder) -> list[str]:
    """A run's checkpoints are not among them."""
    found = []
    for name in checkpoint.folders:
        if step_of(name) is None and not re.search(r"[-_]\d+$", name):
            with suppress(PermissionError):
                files = {*(checkpoint / name).files}
                if ADAPTER_CONFIG in files and files & {*ADAPTER_WEIGHTS} and ARGUMENTS not in files:
                    found.append(name)
    return found


def stated_policy(checkpoint: Subfolder) -> object:
    """TRL's `model_adapter_name`, if the checkpoint has its arguments. No code of that pickle is run."""
    if ARGUMENTS not in checkpoint.files or not (file := checkpoint.peek(ARGUMENTS)):
        return None
    try:
        return load_pickle(file, any_class=True)["model_adapter_name"] if file.read(0, 2) == b"PK" else None
    except (Cancelled, EnvironmentFailure):
        raise
    except Exception:  # unpickling raises every type
        return None
