"""PEFT saves an adapter that has a name in a subfolder of the checkpoint. This finds which of them was trained."""

import re
from contextlib import suppress

from peft_materialize.common.errors import Cancelled, EnvironmentFailure, MaterializeError
from peft_materialize.common.locations.location import Location, Subfolder
from peft_materialize.formats.tensors.files import load_pickle

from .base import holds_model
from .roles import ADAPTER_CONFIG, TRAINER_ARGUMENTS
from .trainers import ADAPTER_PLACES, ADAPTER_WEIGHTS, step_of

_NOT_THE_POLICY = re.compile(r"(?i)(.*[-_.])?(ref|reference|critic|value|reward|teacher)([-_.].*)?")


def is_policy_name(name: str) -> bool:
    """Return whether an adapter's name is one for the model in training, and not for a reference or a critic."""
    return not _NOT_THE_POLICY.fullmatch(name)


def named_adapters(checkpoint: Subfolder) -> list[str]:
    """List the subfolders that hold an adapter. A run's checkpoints are not among them."""
    found = []
    for name in checkpoint.folders:
        if step_of(name) is not None or re.search(r"(^|[-_])\d+$", name):
            continue
        with suppress(PermissionError):
            files = set((checkpoint / name).files)
            if ADAPTER_CONFIG in files and files.intersection(ADAPTER_WEIGHTS) and TRAINER_ARGUMENTS not in files:
                found.append(name)
    return found


def choose_adapter(location: Location, asked: str | None) -> str | None:
    """Return the name of the adapter to merge. `asked` is --adapter-name.

    The result is None where the checkpoint's one adapter has no name, or lies where a trainer puts it.
    """
    root = Subfolder(location)
    names = [] if asked == "default" else named_adapters(root)
    if not names:
        return None
    if asked in names:
        return asked
    policies = [name for name in names if is_policy_name(name) and name not in ADAPTER_PLACES]
    if asked and policies:
        raise MaterializeError(f"{location.label} has no adapter named {asked}", f"choose from {', '.join(names)}")
    stated = _policy_in_arguments(root)
    if stated in names:
        return str(stated)
    if any(name in root.files for name in ADAPTER_WEIGHTS):
        return None
    has_arguments = TRAINER_ARGUMENTS in root.files
    has_model = holds_model(location)
    is_checkpoint = has_arguments or has_model or step_of(location.label.rpartition("/")[2]) is not None
    if not is_checkpoint and len(policies) == len(names):
        return None  # it is a folder of the user's, which holds several runs
    if len(policies) > 1 and not has_model:
        raise MaterializeError(
            f"{location.label} holds the adapters {', '.join(names)}, and does not say which one was trained",
            f"choose one, as with --adapter-name {policies[0]}",
        )
    if len(names) == 1 and has_arguments and not has_model:
        return names[0]  # whatever its name, as for a reward model
    return policies[0] if len(policies) == 1 else None


def _policy_in_arguments(checkpoint: Subfolder) -> object:
    """Return TRL's `model_adapter_name`, if the checkpoint has its arguments. No code of that pickle is run."""
    file = checkpoint.peek(TRAINER_ARGUMENTS)
    if file is None:
        return None
    try:
        if file.read(0, 2) != b"PK":
            return None
        return load_pickle(file, any_class=True)["model_adapter_name"]
    except (Cancelled, EnvironmentFailure):
        raise
    except Exception:  # unpickling raises every type
        return None
