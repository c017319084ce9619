"""Decides what a file of tensors beside an adapter is, if no trainer gives trained weights that name.

Its keys cannot show that it holds weights: a Fisher matrix or an average of steps is keyed just like the model. So a
file that may be part of the model is never merged and never passed over. The user is asked.
"""

import re
from enum import Enum, auto

from peft_materialize.common.errors import Cancelled, EnvironmentFailure, MaterializeError
from peft_materialize.common.files.digests import InputFile
from peft_materialize.formats.architecture.layout import is_multimodal
from peft_materialize.formats.tensors.dtypes import FLOATS
from peft_materialize.formats.tensors.files import is_whole_weights_file
from peft_materialize.formats.tensors.sources import Tensors, same_values
from peft_materialize.merge.inputs.adapters.extra_weights import read_extra_weights
from peft_materialize.merge.inputs.adapters.files import AdapterFiles
from peft_materialize.merge.inputs.adapters.keys import adapter_names, normal_key, parameter_name
from peft_materialize.merge.inputs.base import Base
from peft_materialize.merge.inputs.sharded import is_adapter_state

from .listing import STATE_DICT_NAME

_VALUE_HEAD_KEY = re.compile(r"(^|\.)(v_head|value_head|critic\w*)\.")
_VALUE_HEAD_FILE = re.compile(r"(v|value)_head|critic")
# How a torch file starts today, how it did before torch 1.6, and how a Git LFS pointer does.
_TENSOR_FILE_STARTS = (b"PK", b"\x80\x02\x8a\x0a\x6c\xfc\x9c", b"version https://git-lfs")
_WHOLE_FROM = 0.98  # of the base's parameters. A tied head or a few buffers may be left out
_COMPARED_FACTORS = 4


class Content(Enum):
    """What a file of tensors turned out to hold."""

    TRAINING_STATE = auto()
    VALUE_HEAD = auto()
    COPY = auto()  # of the whole model, or of this adapter
    LIVE_STATE = auto()  # this step's whole state dict, under the name that Trainer gives to it
    MODEL_KEYS = auto()  # tensors that are keyed like the model's
    UNREADABLE = auto()
    FOREIGN = auto()  # tensors that have no place in the model, or no tensors at all


def judge_tensors(file: InputFile, name: str, adapter: AdapterFiles, base: Base) -> Content:
    """Read the file's header, and say what it holds. `name` is its bare name."""
    is_state_dict = bool(STATE_DICT_NAME.fullmatch(name))
    if is_state_dict and not is_whole_weights_file(file):
        return Content.COPY  # it is still being written, or a sweep has kept only its name
    start = file.read(0, min(file.size, 24))
    if not start or not (name.endswith(".safetensors") or start.startswith(_TENSOR_FILE_STARTS)):
        return Content.FOREIGN
    try:
        tensors = read_extra_weights(file)
    except (Cancelled, EnvironmentFailure):
        raise
    except MaterializeError:
        return Content.UNREADABLE
    floats = [key for key, source in tensors.items() if source.dtype in FLOATS and source.shape]
    if not floats:
        return Content.TRAINING_STATE
    if all(map(_VALUE_HEAD_KEY.search, floats)) or _VALUE_HEAD_FILE.match(name):
        return Content.VALUE_HEAD
    own = _by_normal_key(adapter.read())
    if any(".lora_" in key for key in floats):
        return _judge_state_with_lora(_by_normal_key(tensors), own, is_state_dict, base)
    has_wrappers = is_adapter_state(tensors) or any(".base_layer." in key for key in tensors)
    if not has_wrappers and _is_whole(tensors, base):
        return Content.COPY
    return Content.MODEL_KEYS if _has_key_of_model(floats, own, base) else Content.FOREIGN


def _judge_state_with_lora(theirs: Tensors, own: Tensors, is_state_dict: bool, base: Base) -> Content:
    """The LoRA's values show whether the file is of this very step. It may then hold more that was trained."""
    factors = [key for key in theirs if ".lora_" in key][:_COMPARED_FACTORS]
    is_this_step = all(key in own and same_values(own[key], theirs[key]) for key in factors)
    if is_this_step and theirs.keys() <= own.keys():
        return Content.COPY
    if is_this_step:
        return Content.LIVE_STATE if is_state_dict else Content.MODEL_KEYS
    if is_state_dict or _is_whole(theirs, base):
        return Content.COPY
    return Content.MODEL_KEYS if _has_key_of_model(list(theirs), own, base) else Content.FOREIGN


def _by_normal_key(tensors: Tensors) -> Tensors:
    names = adapter_names(tensors)
    return {normal_key(key, names): source for key, source in tensors.items()}


def _is_whole(tensors: Tensors, base: Base) -> bool:
    size = sum(source.numel for source in tensors.values())
    return size >= _WHOLE_FROM * sum(source.numel for source in base.tensors.values())


def _has_key_of_model(keys: list[str], own: Tensors, base: Base) -> bool:
    """Return whether a key lies in or below one of the model's modules, or is a parameter's name less its start."""
    stored = list(base.weight_map or base.stored_tensors)
    top_modules = {name.partition(".")[0] for name in (*stored, *own)} | {"lm_head"}
    if is_multimodal(base.config):  # its towers are stored side by side, and loaded below this module
        top_modules.add("model")
    for key in keys:
        name = parameter_name(normal_key(key))
        if name.partition(".")[0] in top_modules:
            return True
        if "." in name and any(whole.endswith(f".{name}") for whole in stored):
            return True
    return False
