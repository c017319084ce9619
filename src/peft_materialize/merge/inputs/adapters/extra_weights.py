"""Reads a file of weights that were trained beside an adapter. Training scripts save those in many shapes."""

import re
from collections.abc import Iterator
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import InputFile
from peft_materialize.formats.tensors.files import PICKLE_SUFFIXES, load_pickle, read_header
from peft_materialize.formats.tensors.pickles import StandIn
from peft_materialize.formats.tensors.sources import Source, Tensors

TENSOR_SUFFIXES = (".safetensors", *PICKLE_SUFFIXES)
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "module")
_OPTIMIZER_KEY = re.compile(r"(^|\.)(exp_avg\w*|momentum_buffer|optimizer\w*|rng\w*|state\.\d+)(\.|$)")


def read_extra_weights(file: InputFile) -> Tensors:
    """Return the file's tensors by their dotted paths, without those of an optimizer."""
    try:
        stored = read_header(file)[0] if file.label.endswith(".safetensors") else load_pickle(file, any_class=True)
        return {key: source for key, source in _tensors_in(stored) if not _OPTIMIZER_KEY.search(key)}
    except (MaterializeError, MemoryError):
        raise
    except Exception as error:  # unpickling raises every type
        raise MaterializeError(f"{file.label} is cut short or damaged", "save or copy it again") from error


def _tensors_in(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Source]]:
    """Walk nested dicts and pickled modules. A module keeps its parameters and its children in two dicts."""
    if isinstance(value, Source):
        yield ".".join(path), value
    elif isinstance(value, StandIn):
        yield from _tensors_in(value.state, path)
    elif isinstance(value, dict):
        for key, inner in value.items():
            is_container = key in ("_parameters", "_modules") or (not path and key in _STATE_DICT_KEYS)
            if is_container and isinstance(inner, dict):
                yield from _tensors_in(inner, path)
            else:
                yield from _tensors_in(inner, (*path, str(key)))
