"""Reading torch's pickles without running them. Nothing that they name is imported: each name gets a stand-in."""

import io
import math
import pickle
import re
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import InputFile

from .dtypes import CODES, byte_size
from .sources import Computed, Source, Stored

_STORAGES = {
    "Double": "F64", "Float": "F32", "Half": "F16", "BFloat16": "BF16", "Long": "I64", "Int": "I32", "Short": "I16",
    "Char": "I8", "Byte": "U8", "Bool": "BOOL",
}  # fmt: skip
# The classes that describe where shards lie. Those of a device mesh move between torch's releases.
_ALLOWED = re.compile(
    r"torch\.distributed\.(checkpoint\.(metadata|filesystem)|_?tensor|_shard|device_mesh|_mesh_layout|remote_device)\..*"
    r"|torch\._C\._distributed\.\w+|torch\.(device|Tensor|serialization\._get_layout|storage\.UntypedStorage)"
    r"|torch\._utils\._rebuild_wrapper_subclass|pathlib\.(_local\.)?(Pure)?PosixPath|__builtin__\.(frozen)?set"
)


class StandIn:
    """An object of any class: what it would have been built from, and no behaviour."""

    kind = ""
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "StandIn":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: Any) -> None:
        has_slots = isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict)
        self.state = (state[0] or {}) | state[1] if has_slots else state  # its __dict__, and then its slots

    def __setitem__(self, key: Any, value: Any) -> None:
        """A subclass of dict is filled in this way."""
        self.state = {} if self.state is None else self.state
        self.state[key] = value

    def extend(self, items: Any) -> None:
        """A subclass of list is filled in this way."""
        self.arguments += tuple(items)

    def __getitem__(self, name: str) -> Any:
        """An attribute that it would have had."""
        return self.state[name]


def _stand_in(kind: str) -> type:
    return type("StandIn", (StandIn,), {"kind": kind})


class _Strided(Computed):
    def __init__(self, shape: tuple[int, ...], strides: tuple[int, ...], span: Source) -> None:
        super().__init__(shape, span.dtype)
        self._strides, self._span = strides, span

    def compute(self) -> Any:
        return self._span.load().as_strided(self.shape, self._strides)


def _tensor(storage: Stored, start: int, shape: Any, strides: Any, dtype: str) -> Source:
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if math.prod(shape) else 0
    if min(start, *shape, *strides, 0) < 0 or (
        span and byte_size(start + span, dtype) > storage.numel * storage.itemsize
    ):
        raise ValueError("a tensor lies outside its storage")
    place = storage.file, storage.offset + byte_size(start, dtype)
    if all(size < 2 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)):
        return Stored(shape, dtype, *place)
    return _Strided(shape, strides, Stored((span,), dtype, *place))


def _subclass(build: Callable[..., Any], kind: type[StandIn], arguments: Any, state: Any) -> Any:
    if isinstance(plain := build(*arguments), Source):  # a tensor that only had attributes
        return plain
    tensor = kind(*arguments)
    tensor.__setstate__(state)
    return tensor


def _own_meaning(module: str, name: str) -> Any:
    """Fresh objects, since a pickle can set attributes on whatever it is given."""
    if module == "torch" and name.removesuffix("Storage") in _STORAGES:
        return _STORAGES[name.removesuffix("Storage")]
    if module == "torch" and name in CODES:
        return CODES[name]
    return {
        "collections.OrderedDict": OrderedDict,
        "torch.Size": tuple,
        "__builtin__.getattr": lambda _, inner: _stand_in(inner),  # how a class inside a class is named
        "torch._tensor._rebuild_from_type_v2": lambda *arguments: _subclass(*arguments),
        "torch._utils._rebuild_parameter": lambda data, *_: data,
        "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
        "torch._utils._rebuild_tensor_v2": lambda storage, *layout: _tensor(storage, *layout[:3], storage.dtype),  # type: ignore[call-arg]
        "torch._utils._rebuild_tensor_v3": lambda storage, *layout: _tensor(storage, *layout[:3], layout[5]),  # type: ignore[call-arg]
    }.get(f"{module}.{name}")


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, data: bytes, label: str, storage: Callable[[str, str], Stored] | None = None, any_class: bool = False
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._label, self._storage, self._any_class = label, storage, any_class

    def find_class(self, module: str, name: str) -> Any:
        if (meaning := _own_meaning(module, name)) is not None:
            return meaning
        if not self._any_class and not _ALLOWED.fullmatch(f"{module}.{name}"):
            raise MaterializeError(
                f"{self._label} names {module}.{name}, so it holds more than tensors",
                "save the model's state_dict alone; pickled code is never run",
            )
        return _stand_in(name)

    def persistent_load(self, identity: Any) -> Stored:
        _, dtype, key, *_ = identity
        if self._storage is None:
            raise ValueError("it refers to a storage, and has none")
        return self._storage(key, dtype if isinstance(dtype, str) else "U8")


class _Window(io.RawIOBase):
    """A stretch of a file, for zipfile."""

    def __init__(self, file: InputFile, start: int, size: int) -> None:
        self._file, self._start, self._size, self._at = file, start, size, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._size - self._at))
        memoryview(buffer)[:count] = self._file.read(self._start + self._at, count)
        self._at += count
        return count


def read_pickle(file: InputFile) -> Any:
    return _Unpickler(file.read(0, file.size), file.label).load()


class Compressed(ValueError):
    """Someone has packed the archive again, so its tensors cannot be read in place."""


def read_saved(file: InputFile, start: int, size: int, any_class: bool = False) -> Any:
    """What `torch.save` wrote in that stretch of the file. Its tensors come as sources, and are not read yet.

    `any_class` is for a file that also holds a trainer's own objects. They get stand-ins too.
    """
    with zipfile.ZipFile(_Window(file, start, size)) as archive:
        root = archive.namelist()[0].partition("/")[0]

        def storage(key: str, dtype: str) -> Stored:
            member = archive.getinfo(f"{root}/data/{key}")
            if member.compress_type != zipfile.ZIP_STORED:
                raise Compressed("it was compressed after torch wrote it")
            # The member's own header has 30 bytes, and ends with the lengths of the two fields that follow it.
            fields = struct.unpack("<HH", file.read(start + member.header_offset + 26, 4))
            offset = start + member.header_offset + 30 + sum(fields)
            return Stored((member.file_size // byte_size(1, dtype),), dtype, file, offset)

        return _Unpickler(archive.read(f"{root}/data.pkl"), file.label, storage, any_class).load()
