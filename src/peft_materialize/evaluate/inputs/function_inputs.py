"""The code, the data and the files that a Python function's scores depend on.

The function's source text would be simpler to explain, but its data may come from anywhere, such as the script's
arguments. So the variables that its code refers to are followed, by value.
"""

import argparse
import dataclasses
import dis
import enum
import functools
import hashlib
import itertools
import os
import re
import site
import sys
import sysconfig
import types
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

import msgspec
import numpy as np

from peft_materialize.common.files.digests import digest_of
from peft_materialize.formats.tensors.dtypes import byte_view

from .task import Task

_DEEPEST = 20
_FILE_NAME = re.compile(r"[^\n\0]{1,500}\.[A-Za-z]\w{1,10}")
_MOST_FILES = 1000
_LIBRARIES = ("<frozen", sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def name_of(function: Any) -> str:
    if isinstance(function, functools.partial):
        return name_of(function.func)
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def function_task(function: Any) -> Task:
    """Describe a function as it is now. The functions and classes of its own module that it uses are followed."""
    reader = _Reader()
    reader.visit(function)
    return Task(
        command=(f"{name_of(function)}()",),
        is_function=True,
        directory=os.path.realpath(Path.cwd()),
        function_files=tuple(sorted(reader.files)[:_MOST_FILES]),
        variables={name: digest_of(values) for name, values in reader.found.items()},
    )


class _Reader:
    def __init__(self) -> None:
        self.found: dict[str, list[Any]] = defaultdict(list)  # a wrapper has its function's name, and lambdas share one
        self.files: set[str] = set()  # what looks like a file's name, and the user's other modules
        self._visited: dict[int, Any] = {}
        self._modules: set[str] = set()  # the user's

    def visit(self, code: Any) -> None:
        """Anything that can be called, or an instance of one of the user's classes."""
        if id(code) in self._visited:
            return
        self._visited[id(code)] = code
        self._modules |= {code.__module__} if isinstance(code, types.FunctionType) else set()
        for inner in _called_by(code):
            self.visit(inner)
        uses = _uses(code.__code__) if isinstance(code, types.FunctionType) else []
        for name, value in _variables(code).items():
            read = {attribute for variable, attribute in uses if variable == name}
            fields = {} if isinstance(value, types.ModuleType) else _fields(value)
            for field in sorted(read & fields.keys()):
                self.found[f"{name_of(code)}'s {name}.{field}"].append(self._plain(fields[field], 0))
            # Parsed arguments may differ in each run, in what the code does not read.
            if not read or not read <= fields.keys() or isinstance(value, type):
                self.found[f"{name_of(code)}'s {name}"].append(self._plain(value, 0))

    def _plain(self, value: Any, depth: int) -> Any:
        """Return the value as JSON. Any other object, such as a model or a client, counts as its type alone."""
        if isinstance(value, str | PurePath) and _FILE_NAME.fullmatch(str(value)):
            self.files.add(str(value))
        if isinstance(value, bytes | PurePath | range | enum.Enum | np.generic):
            return repr(value)
        if value is None or isinstance(value, bool | int | float | str):
            return value
        is_users = isinstance(value, functools.partial) or _module_of(value) in self._modules
        if depth < _DEEPEST and (content := _content(value)) is not None:
            if is_users:
                self.visit(type(value))
            items = [self._plain(item, depth + 1) for item in content]
            return sorted(map(digest_of, items)) if isinstance(value, Mapping | set | frozenset) else items
        if is_users:
            self.visit(value)
            return name_of(value)
        self._note_module(value)
        return type(value).__name__

    def _note_module(self, value: Any) -> None:
        """Add the source file of a module of the user's, or of a function or a class that was imported from one."""
        if not isinstance(value, types.ModuleType | types.FunctionType | type):
            return
        module = value if isinstance(value, types.ModuleType) else sys.modules.get(value.__module__)
        source = _fields(module).get("__file__")
        is_ours = _fields(module).get("__name__", "").partition(".")[0] == __name__.partition(".")[0]
        if source and not source.startswith(_LIBRARIES) and not is_ours:
            self.files.add(source)


def _module_of(value: Any) -> Any:
    """Where it was defined, or else its class. A decorator's object names its function's module."""
    is_code = isinstance(value, types.FunctionType | types.MethodType | type) or "__wrapped__" in _fields(value)
    return getattr(value if is_code else type(value), "__module__", None)


def _fields(value: Any) -> Mapping[str, Any]:
    return getattr(value, "__dict__", {})


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Imports nothing: where the library is not loaded, there is no such value."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _content(value: Any) -> Iterable[Any] | None:
    """What stands for a value that holds data. None for any other."""
    if isinstance(value, list | tuple | set | frozenset | Mapping):
        return list(value.items() if isinstance(value, Mapping) else value)
    if isinstance(value, types.CodeType):
        return value.co_code.hex(), value.co_names, value.co_consts
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, msgspec.Struct):  # such as vLLM's SamplingParams
        return msgspec.structs.astuple(value)
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return [vars(value)]
    if dataclasses.is_dataclass(type(value)):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, np.memmap) and value.filename and (file := Path(value.filename)).exists():  # it may be huge
        return value.shape, file, file.stat().st_mtime_ns
    if isinstance(value, np.ndarray):
        return value.shape, value.tolist() if value.dtype.hasobject else hashlib.sha256(value.tobytes()).hexdigest()
    if _is_instance(value, "torch", "Tensor") and not (value.is_meta or value.is_sparse):
        return tuple(value.shape), hashlib.sha256(byte_view(value.detach().cpu().contiguous())).hexdigest()
    if _is_instance(value, "pandas", "DataFrame") or _is_instance(value, "pandas", "Series"):
        return [value.to_dict()]
    if _is_instance(value, "datasets", "Dataset"):
        return [value._fingerprint]
    return None


def _uses(code: types.CodeType) -> list[tuple[str, str]]:
    """Each use of an outer variable, with the attribute that it reads, or "" if it takes the whole."""
    own = [
        (load.argval, after.argval if after.opname in ("LOAD_ATTR", "LOAD_METHOD") else "")
        for load, after in itertools.pairwise(dis.get_instructions(code))
        if load.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")
    ]
    return own + [use for inner in code.co_consts if isinstance(inner, types.CodeType) for use in _uses(inner)]


def _closure(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def _called_by(code: Any) -> list[Any]:
    """What it wraps. That may be of another module than a decorator's wrapper is."""
    if isinstance(code, functools.partial):
        return [code.func]
    if isinstance(code, types.MethodType):
        return [code.__func__]
    if isinstance(code, types.FunctionType):
        inner = (value for value in _closure(code).values() if isinstance(value, types.FunctionType))
        return [function for function in inner if not function.__code__.co_filename.startswith(_LIBRARIES)]
    if isinstance(code, type):
        members = [member.fget if isinstance(member, property) else member for member in vars(code).values()]
        members = [member.__func__ if isinstance(member, staticmethod | classmethod) else member for member in members]
        functions = [member for member in members if isinstance(member, types.FunctionType)]
        return [function for function in functions if function.__module__ == code.__module__]
    return [_fields(code).get("__wrapped__", type(code))]


def _variables(code: Any) -> Mapping[str, Any]:
    """All that it can see, beside its argument."""
    if isinstance(code, functools.partial):
        return {"arguments": code.args, **code.keywords}
    if isinstance(code, types.MethodType):
        return {"class": type(code.__self__), **_fields(code.__self__)}
    if isinstance(code, type):
        return {"bases": code.__bases__} | {
            name: value for name, value in vars(code).items() if not name.startswith("_")
        }
    if not isinstance(code, types.FunctionType):
        return {name: value for name, value in _fields(code).items() if not name.startswith("__")}
    known = code.__globals__
    seen = {name: known[name] for name in sorted({name for name, _ in _uses(code.__code__)} & known.keys())}
    return seen | _closure(code) | {"code": code.__code__, "defaults": [code.__defaults__, code.__kwdefaults__]}
