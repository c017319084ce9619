"""Weights that were trained beside an adapter, and saved in a file of their own. Its tensors tell, and not its name."""

import re
from collections.abc import Callable, Iterator
from typing import Any, Literal

from peft_materialize.common.errors import Cancelled, EnvironmentFailure, MaterializeError
from peft_materialize.common.files.digests import InputFile
from peft_materialize.formats.tensors.dtypes import FLOATS
from peft_materialize.formats.tensors.files import PICKLE_SUFFIXES, load_pickle, read_header
from peft_materialize.formats.tensors.pickles import StandIn
from peft_materialize.formats.tensors.sources import Source, Tensors, same_values
from peft_materialize.merge.inputs.sharded import is_adapter_state

from .keys import adapter_names, normal_key

SUFFIXES = (".safetensors", *PICKLE_SUFFIXES)
# weights: to be merged. unclear: it has tensors, or cannot be read, and nothing shows that they are the model's.
Role = Literal["weights", "value head", "training state", "unclear"]
_WRAPPING_KEYS = ("state_dict", "model_state_dict", "model", "module")
_OPTIMIZERS = re.compile(r"(^|\.)(exp_avg\w*|momentum_buffer|optimizer\w*|rng\w*|state\.\d+)(\.|$)")
_VALUE_HEAD = re.compile(r"(^|\.)(v_head|value_head|critic\w*)\.")
_RESULTS = re.compile(r"result|metric|eval|score|log|predict|loss|cache|stat(s|istics)")
_PARTS = re.compile(r"embed|prompt|proj|head|router|gate|trainable|param")
_LEGACY_TORCH = b"\x80\x02\x8a\x0a\x6c\xfc\x9c"  # the start of a file that torch wrote before 1.6


def _tensors_in(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Source]]:
    """By their dotted paths. A pickled module has its parameters and its children in two dicts."""
    if isinstance(value, Source):
        yield ".".join(path), value
    elif isinstance(value, StandIn):
        yield from _tensors_in(value.state, path)
    elif isinstance(value, dict):
        for key, inner in value.items():
            is_wrapping = key in ("_parameters", "_modules") or (not path and key in _WRAPPING_KEYS)
            yield from _tensors_in(inner, path if is_wrapping and isinstance(inner, dict) else (*path, str(key)))


def read_extra(file: InputFile) -> Tensors:
    """The tensors that are not an optimizer's."""
    try:
        stored = read_header(file)[0] if file.label.endswith(".safetensors") else load_pickle(file, any_class=True)
        return {key: source for key, source in _tensors_in(stored) if not _OPTIMIZERS.search(key)}
    except (MaterializeError, MemoryError):
        raise
    except Exception as error:  # unpickling raises every type
        raise MaterializeError(f"{file.label} is cut short or damaged", "save or copy it again") from error


def _is_of_this_step(tensors: Tensors, own: Tensors) -> bool:
    """For a state dict that has a LoRA too: another step's, or an average of steps, has other values in it."""
    ours, theirs = ({normal_key(key, adapter_names(one)): one[key] for key in one} for one in (own, tensors))
    factors = [key for key in theirs if ".lora_" in key]
    is_same = all(key in ours and same_values(ours[key], theirs[key]) for key in factors[:4])
    return is_same and bool(theirs.keys() - ours.keys())


def role_of(file: InputFile, read_adapter: Callable[[], Tensors]) -> Role:
    """A damaged file of tensors counts as weights, so that the merge does not pass without it."""
    name = file.label.rpartition("/")[2]
    start = file.read(0, min(file.size, 24))
    if not (name.endswith(".safetensors") or start.startswith((b"PK", _LEGACY_TORCH, b"version https://git-lfs"))):
        return "unclear" if start else "weights"
    try:
        tensors = read_extra(file)
    except (Cancelled, EnvironmentFailure):
        raise
    except MaterializeError:
        return "unclear" if _RESULTS.search(name) else "weights"
    if not (floats := [key for key, source in tensors.items() if source.dtype in FLOATS and source.shape]):
        return "training state"
    if all(map(_VALUE_HEAD.search, floats)) or re.match(r"(v|value)_head|critic", name):
        return "value head"
    if any(".lora_" in key for key in floats):
        return "weights" if _is_of_this_step(tensors, read_adapter()) else "unclear"
    if any(re.search(r"(^|\.)(weight|bias)$", key) for key in floats):
        return "weights"
    may_be_parameters = any("." in key for key in floats) or _PARTS.search(" ".join([name, *floats]))
    return "weights" if may_be_parameters and not _RESULTS.search(name) else "unclear"


def is_copy_of_model(file: InputFile, model_size: Callable[[], int]) -> bool:
    """A whole state dict that has PEFT's keys is no copy: it is the live model, frozen and trained weights alike."""
    try:
        tensors = read_extra(file)
    except (Cancelled, EnvironmentFailure):
        raise
    except MaterializeError:
        return False
    is_live = is_adapter_state(tensors) or any(".base_layer." in key for key in tensors)
    return not is_live and sum(source.numel for source in tensors.values()) >= 0.98 * model_size()
