"""Listing the tensors of one weights file, from its header alone."""

import io
import math
import warnings
from contextlib import suppress
from typing import Annotated, Any

from msgspec import Meta, Struct, ValidationError, convert

from peft_materialize.common.errors import Cancelled, EnvironmentFailure, MaterializeError
from peft_materialize.common.files.digests import InputFile, LocalFile
from peft_materialize.common.files.text import parse_object, refuse_lfs_pointer, refuse_oversize

from .dtypes import DTYPES
from .pickles import Compressed, read_saved
from .sources import InMemory, Source, Stored

HEADER_LIMIT = 100_000_000
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_AGAIN = "download or save it again"
_Sizes = Annotated[tuple[Annotated[int, Meta(ge=0, lt=1 << 62)], ...], Meta(max_length=32)]


def read_tensors(file: InputFile) -> dict[str, Source]:
    refuse_lfs_pointer(file.read(0, min(file.size, 64)), file.label)
    if file.label.endswith(PICKLE_SUFFIXES):
        return _read_pickle(file)
    return read_header(file)[0]


def is_whole_weights_file(file: InputFile) -> bool:
    try:
        return bool(read_tensors(file))
    except (Cancelled, EnvironmentFailure):
        raise
    except MaterializeError:
        return False


class _Entry(Struct):
    shape: _Sizes
    data_offsets: _Sizes
    dtype: Any = None


def read_header(file: InputFile) -> tuple[dict[str, Source], dict[str, Any]]:
    """The tensors of a safetensors file in the order of their bytes, and its metadata."""

    def cut(needed: int) -> MaterializeError:
        return MaterializeError(f"{file.label} is cut short: it has {file.size} bytes and needs {needed}", _AGAIN)

    def damaged(cause: str) -> MaterializeError:
        return MaterializeError(f"{file.label} is not a valid safetensors file: {cause}", _AGAIN)

    if file.size < 8:
        raise cut(8)
    length = int.from_bytes(file.read(0, 8), "little")
    if length > max(file.size, HEADER_LIMIT):
        raise damaged(f"it claims a header of {length} bytes, over the limit of 100 MB")
    refuse_oversize(length, HEADER_LIMIT, f"the header of {file.label}")
    if 8 + length > file.size:
        raise cut(8 + length)
    header = parse_object(file.read(8, length), f"the header of {file.label}")
    metadata = header.pop("__metadata__", None)
    entries = {}
    for name, fields in header.items():
        try:
            entry = entries[name] = convert(fields, _Entry)
        except ValidationError:
            raise damaged(f"{name!r} has no valid shape and offsets") from None
        if str(entry.dtype) not in DTYPES:
            raise damaged(f"{name!r} has the unknown dtype {entry.dtype!r}")
    tensors: dict[str, Source] = {}
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        size, odd_bits = divmod(math.prod(entry.shape) * DTYPES[entry.dtype][1], 8)
        if odd_bits or entry.data_offsets != (end, end + size):
            raise damaged(f"the offsets of {name!r} do not fit its shape or its neighbours")
        tensors[name] = Stored(entry.shape, entry.dtype, file, 8 + length + end)
        end += size
    if 8 + length + end > file.size:
        raise cut(8 + length + end)
    if 8 + length + end < file.size:
        raise damaged(f"{file.size - 8 - length - end} bytes follow its last tensor")
    return tensors, metadata if isinstance(metadata, dict) else {}


def load_pickle(file: InputFile, any_class: bool = False) -> Any:
    """Whatever `torch.save` wrote, with sources for its tensors. Raises every type for a damaged file."""
    if file.read(0, min(file.size, 2)) == b"PK":
        with suppress(Compressed):
            return read_saved(file, 0, file.size, any_class)
    import torch  # only it reads the format from before 1.6, which it loads whole

    stream = file.path if isinstance(file, LocalFile) else io.BytesIO(file.read(0, file.size))
    with warnings.catch_warnings(action="ignore"):
        state = torch.load(stream, map_location="cpu", weights_only=True)
    if not isinstance(state, dict):
        return state
    return {name: InMemory(value) if isinstance(value, torch.Tensor) else value for name, value in state.items()}


def _read_pickle(file: InputFile) -> dict[str, Source]:
    try:
        state = load_pickle(file)
    except (MaterializeError, MemoryError):
        raise
    except Exception as error:  # unpickling raises every type
        raise MaterializeError(
            f"{file.label} is cut short, damaged, or holds more than tensors ({type(error).__name__})",
            f"{_AGAIN}, as safetensors if you can; pickled code is never run",
        ) from error
    if not isinstance(state, dict) or not all(
        isinstance(name, str) and isinstance(value, Source) and value.itemsize for name, value in state.items()
    ):
        raise MaterializeError(f"{file.label} is not a flat dict of tensors", "save the state_dict alone")
    return dict(state)
