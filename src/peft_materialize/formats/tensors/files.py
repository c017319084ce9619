"""Lists the tensors in one weights file, which is safetensors or a `torch.save`. No values are read."""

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
_DAMAGED_HINT = "download or save it again"
_Sizes = Annotated[tuple[Annotated[int, Meta(ge=0, lt=1 << 62)], ...], Meta(max_length=32)]


def read_tensors(file: InputFile) -> dict[str, Source]:
    """Return the tensors in a weights file, by name. The file's suffix decides its format."""
    refuse_lfs_pointer(file.read(0, min(file.size, 64)), file.label)
    if file.label.endswith(PICKLE_SUFFIXES):
        return _read_pickle(file)
    tensors, _ = read_header(file)
    return tensors


def is_whole_weights_file(file: InputFile) -> bool:
    """Return whether the file holds tensors and is complete, unlike one that a trainer is still writing."""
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
    """Return the tensors of a safetensors file in the order of their bytes, and its metadata.

    The file is 8 bytes that give the header's length, the header as JSON, and then the tensors without gaps.
    """

    def cut_short(needed: int) -> MaterializeError:
        return MaterializeError(
            f"{file.label} is cut short: it has {file.size} bytes and needs {needed}", _DAMAGED_HINT
        )

    def damaged(cause: str) -> MaterializeError:
        return MaterializeError(f"{file.label} is not a valid safetensors file: {cause}", _DAMAGED_HINT)

    if file.size < 8:
        raise cut_short(8)
    length = int.from_bytes(file.read(0, 8), "little")
    if length > max(file.size, HEADER_LIMIT):
        raise damaged(f"it claims a header of {length} bytes, over the limit of 100 MB")
    refuse_oversize(length, HEADER_LIMIT, f"the header of {file.label}")
    data_start = 8 + length
    if data_start > file.size:
        raise cut_short(data_start)
    header = parse_object(file.read(8, length), f"the header of {file.label}")
    metadata = header.pop("__metadata__", None)
    entries = {}
    for name, fields in header.items():
        try:
            entry = convert(fields, _Entry)
        except ValidationError:
            raise damaged(f"{name!r} has no valid shape and offsets") from None
        if str(entry.dtype) not in DTYPES:
            raise damaged(f"{name!r} has the unknown dtype {entry.dtype!r}")
        entries[name] = entry
    tensors: dict[str, Source] = {}
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        size, odd_bits = divmod(math.prod(entry.shape) * DTYPES[entry.dtype][1], 8)
        if odd_bits or entry.data_offsets != (end, end + size):
            raise damaged(f"the offsets of {name!r} do not fit its shape or its neighbours")
        tensors[name] = Stored(entry.shape, entry.dtype, file, data_start + end)
        end += size
    expected_size = data_start + end
    if file.size < expected_size:
        raise cut_short(expected_size)
    if file.size > expected_size:
        raise damaged(f"{file.size - expected_size} bytes follow its last tensor")
    return tensors, metadata if isinstance(metadata, dict) else {}


def load_pickle(file: InputFile, any_class: bool = False) -> Any:
    """Return the object that `torch.save` wrote, with a `Source` in place of each tensor.

    `any_class` is as for `read_saved`. A damaged file may raise an exception of any type.
    """
    is_zip = file.read(0, min(file.size, 2)) == b"PK"
    if is_zip:
        with suppress(Compressed):
            return read_saved(file, 0, file.size, any_class)
    # Only torch reads a compressed archive or the format from before torch 1.6. It loads the whole file.
    import torch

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
            f"{_DAMAGED_HINT}, as safetensors if you can; pickled code is never run",
        ) from error
    if not isinstance(state, dict) or not all(
        isinstance(name, str) and isinstance(value, Source) and value.itemsize for name, value in state.items()
    ):
        raise MaterializeError(f"{file.label} is not a flat dict of tensors", "save the state_dict alone")
    return dict(state)
