"""Listing the tensors of one weights file, from its header alone."""

import math
import warnings
from typing import Any

from ..errors import MaterializeError
from ..storage.digests import InputFile, LocalFile
from ..storage.text import parse_object, refuse_lfs_pointer, refuse_oversize
from .dtypes import CODES, DTYPES, code_of
from .sources import InMemory, Source, Stored

HEADER_LIMIT = 100_000_000
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_AGAIN = "download or save it again"


def read_tensors(file: InputFile) -> dict[str, Source]:
    refuse_lfs_pointer(file.read(0, min(file.size, 64)), file.label)
    if isinstance(file, LocalFile) and file.path.suffix in PICKLE_SUFFIXES:
        return _read_pickle(file)
    return read_header(file)[0]


def _is_sizes(value: Any) -> bool:
    return isinstance(value, list) and len(value) <= 32 and all(type(n) is int and 0 <= n < 1 << 62 for n in value)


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
    for name, entry in header.items():
        fields = entry if isinstance(entry, dict) else {}
        if not (_is_sizes(fields.get("shape")) and _is_sizes(fields.get("data_offsets"))):
            raise damaged(f"{name!r} has no valid shape and offsets")
        if str(entry.get("dtype")) not in DTYPES:
            raise damaged(f"{name!r} has the unknown dtype {entry.get('dtype')!r}")
    tensors: dict[str, Source] = {}
    end = 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        size, odd_bits = divmod(math.prod(entry["shape"]) * DTYPES[entry["dtype"]][1], 8)
        if odd_bits or entry["data_offsets"] != [end, end + size]:
            raise damaged(f"the offsets of {name!r} do not fit its shape or its neighbours")
        tensors[name] = Stored(entry["shape"], entry["dtype"], file, 8 + length + end)
        end += size
    if 8 + length + end > file.size:
        raise cut(8 + length + end)
    if 8 + length + end < file.size:
        raise damaged(f"{file.size - 8 - length - end} bytes follow its last tensor")
    return tensors, metadata if isinstance(metadata, dict) else {}


def _read_pickle(file: LocalFile) -> dict[str, Source]:
    """Loading onto the meta device gives each storage's offset, so these are read in tiles too."""
    import torch

    def load(device: str) -> dict[str, torch.Tensor]:
        try:
            with warnings.catch_warnings(action="ignore"):
                state = torch.load(file.path, map_location=device, weights_only=True)
        except Exception as error:  # unpickling raises every type
            raise MaterializeError(
                f"{file.label} is cut short, damaged, or holds more than tensors ({type(error).__name__})",
                f"{_AGAIN}, as safetensors if you can; pickled code is never run",
            ) from error
        if not isinstance(state, dict) or not all(
            isinstance(name, str)
            and isinstance(value, torch.Tensor)
            and CODES.get(str(value.dtype)[len("torch.") :], "F4") != "F4"
            for name, value in state.items()
        ):
            raise MaterializeError(f"{file.label} is not a flat dict of tensors", "save the state_dict alone")
        return state

    if _is_uncompressed_zip(file):
        state = load("meta")
        offsets = {name: getattr(value.untyped_storage(), "_checkpoint_offset", None) for name, value in state.items()}
        stored: dict[str, Source] = {
            name: Stored(value.shape, code_of(value.dtype), file, start + int(value.storage_offset()) * value.itemsize)
            for name, value in state.items()
            if (start := offsets[name]) is not None and value.is_contiguous()
        }
        if len(stored) == len(state):
            return stored
    return {name: InMemory(value) for name, value in load("cpu").items()}


def _is_uncompressed_zip(file: LocalFile) -> bool:
    import zipfile

    try:
        with zipfile.ZipFile(file.path) as archive:
            return all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return False
