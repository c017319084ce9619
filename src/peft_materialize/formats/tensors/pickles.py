"""Reads the files of `torch.save` without torch, and without running any code that they name.

Such a file is a zip archive. It holds a pickle, and the raw bytes of each tensor's storage as a member of its own.
We unpickle each tensor as a `Source` that points into the archive, and each object of another class as a `StandIn`.
Start with `read_saved`.
"""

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

# The dtype of each of torch's storage classes, such as `FloatStorage`.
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
    """Takes the place of a pickled object. It records what the object would have been built from, and runs nothing."""

    kind = ""  # the name of the real class, such as "DTensor"
    arguments: tuple[Any, ...]  # those of its constructor
    state: Any = None  # usually a dict of its attributes

    def __new__(cls, *arguments: Any, **_: Any) -> "StandIn":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: Any) -> None:
        has_slots = isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict)
        if has_slots:
            attributes, slots = state
            state = (attributes or {}) | slots
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """Record an item. Pickle fills a subclass of dict this way."""
        if self.state is None:
            self.state = {}
        self.state[key] = value

    def extend(self, items: Any) -> None:
        """Record some items. Pickle fills a subclass of list this way."""
        self.arguments += tuple(items)

    def __getitem__(self, name: str) -> Any:
        """Return an attribute that the real object would have had."""
        return self.state[name]


def _stand_in(kind: str) -> type:
    return type("StandIn", (StandIn,), {"kind": kind})


class _Strided(Computed):
    """A tensor that is not contiguous. `span` is the range of its storage that holds its values."""

    def __init__(self, shape: tuple[int, ...], strides: tuple[int, ...], span: Source) -> None:
        super().__init__(shape, span.dtype)
        self._strides = strides
        self._span = span

    def compute(self) -> Any:
        return self._span.load().as_strided(self.shape, self._strides)


def _tensor(storage: Stored, start: int, shape: Any, strides: Any, dtype: str) -> Source:
    """Return the tensor that starts `start` values into a storage."""
    span = 0  # the number of values from its first to its last
    if math.prod(shape):
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    has_negative = min(start, *shape, *strides, 0) < 0
    overruns = span and byte_size(start + span, dtype) > storage.numel * storage.itemsize
    if has_negative or overruns:
        raise ValueError("a tensor lies outside its storage")
    offset = storage.offset + byte_size(start, dtype)
    is_contiguous = all(size < 2 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))
    if is_contiguous:
        return Stored(shape, dtype, storage.file, offset)
    return _Strided(shape, strides, Stored((span,), dtype, storage.file, offset))


def _subclass(build: Callable[..., Any], kind: type[StandIn], arguments: Any, state: Any) -> Any:
    """Rebuild an instance of a subclass of Tensor, such as a DTensor."""
    plain = build(*arguments)
    if isinstance(plain, Source):  # an ordinary tensor that only had extra attributes
        return plain
    tensor = kind(*arguments)
    tensor.__setstate__(state)
    return tensor


def _replacement(module: str, name: str) -> Any:
    """Return our own version of a name that torch's pickles use, or None if it needs none.

    Each function is a new lambda, because a pickle can set attributes on any object that it is given.
    """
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
        self._label = label
        self._storage = storage
        self._any_class = any_class

    def find_class(self, module: str, name: str) -> Any:
        replacement = _replacement(module, name)
        if replacement is not None:
            return replacement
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
    """A byte range of an input file, as the file object that zipfile needs."""

    def __init__(self, file: InputFile, start: int, size: int) -> None:
        self._file = file
        self._start = start
        self._size = size
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        self._position = max(0, origin + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._size - self._position))
        memoryview(buffer)[:count] = self._file.read(self._start + self._position, count)
        self._position += count
        return count


def read_pickle(file: InputFile) -> Any:
    """Read a bare pickle that holds no tensors, such as the `.metadata` of a distributed checkpoint."""
    return _Unpickler(file.read(0, file.size), file.label).load()


class Compressed(ValueError):
    """Someone has packed the archive again, so its tensors cannot be read in place."""


def read_saved(file: InputFile, start: int, size: int, any_class: bool = False) -> Any:
    """Return the object that `torch.save` wrote in a byte range of the file, with a `Source` for each tensor.

    A class that has nothing to do with tensors or shards is refused. Pass `any_class` for a file that also holds a
    trainer's own objects, which then get stand-ins too.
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
