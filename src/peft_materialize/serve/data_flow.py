"""Following each tensor that is handed to an engine, through whatever its loader does, to the memory where it ends.

An engine renames, splits, fuses and repacks weights in ways of its own for each model, so the values cannot simply be
compared. But all of that is torch operations. Each one passes the names of its inputs on to the memory that it writes.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

aten = torch.ops.aten
_ALLOCATING = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided}
_TAKING_ONLY_A_SHAPE = {aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones, aten.new_full}
_OVERWRITING = {aten.copy_, aten.fill_, aten.zero_}

NamedTensors = Iterable[tuple[str, torch.Tensor]]
# Given a copy's target on the meta device, it may carry the copy out elsewhere, and says whether it did.
Redirect = Callable[[torch.Tensor, torch.Tensor], bool]


@dataclass
class Contents:
    """What is known of one block of memory."""

    names: set[str] = field(default_factory=set)  # the sent tensors that went into it
    unwritten: int = 0  # bytes that nothing has written since they were allocated
    spoiled: bool = False  # it was computed from such bytes

    @property
    def is_garbage(self) -> bool:
        return self.unwritten > 0 or self.spoiled


class DataFlow(TorchDispatchMode):
    """Active inside `with`, in that thread. It may be entered again for another attempt, after `forget_names`."""

    def __init__(self) -> None:
        super().__init__()
        self._memory: WeakKeyDictionary[torch.UntypedStorage, Contents] = WeakKeyDictionary()
        self.redirect: Redirect = lambda target, source: False
        self.sent: set[str] = set()
        self.copied_to_meta: set[str] = set()  # a loader meant to keep these, but such a copy holds no data
        self.given_to_kernels: set[str] = set()  # read by an operation that is not torch's own

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled in here, and torch would otherwise import its compiler, which takes a second."""
        return False

    def forget_names(self) -> None:
        """Garbage that an earlier attempt left stays known."""
        for names in (self.sent, self.copied_to_meta, self.given_to_kernels):
            names.clear()
        for contents in self._memory.values():
            contents.names.clear()

    def sending(self, tensors: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
        """The same tensors, each marked with its name. Computing them is not followed, which would be slow."""
        remaining = iter(tensors)
        while True:
            with _disable_current_modes():
                if (named := next(remaining, None)) is None:
                    return
                name, tensor = named
                if tensor.untyped_storage().nbytes() > tensor.nbytes:  # such as a view of a whole mapped file
                    tensor = tensor.clone()
                self._memory[tensor.untyped_storage()] = Contents({name})
            self.sent.add(name)
            yield name, tensor

    def contents(self, tensor: torch.Tensor) -> Contents:
        return (self._memory.get(tensor.untyped_storage()) if _has_memory(tensor) else None) or Contents()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operation = kwargs or {}, func.overloadpacket
        if operation is aten.copy_ and args[0].is_meta and isinstance(args[1], torch.Tensor):
            self.copied_to_meta |= self.contents(args[1]).names
            with self:  # torch leaves the mode while this method runs
                if not args[1].is_meta and self.redirect(args[0], args[1]):
                    return args[0]
        result = func(*args, **kwargs)
        if operation in _ALLOCATING:
            if _has_memory(result):
                self._memory[result.untyped_storage()] = Contents(unwritten=result.nbytes)
        elif not (func.is_view and _is_view_of(args[0], result)) and operation not in _TAKING_ONLY_A_SHAPE:
            self._pass_on(func, args, kwargs, result)
        return result

    def _pass_on(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        read: list[torch.Tensor] = []
        written: list[torch.Tensor] = []
        for position, parameter in enumerate(func._schema.arguments):
            value = args[position] if position < len(args) else kwargs.get(parameter.name)
            (written if parameter.alias_info and parameter.alias_info.is_write else read).extend(_tensors_in(value))
        sources = [self.contents(tensor) for tensor in read]
        names = set[str]().union(*(source.names for source in sources))
        spoiled = any(source.is_garbage for source in sources)
        if func.namespace != "aten":
            self.given_to_kernels |= names
        for target in written or _tensors_in(result):
            if not _has_memory(target):
                continue
            storage = target.untyped_storage()
            contents = self._memory.setdefault(storage, Contents())
            is_replaced = func.overloadpacket in _OVERWRITING and target.nbytes >= storage.nbytes()
            contents.names |= names
            contents.unwritten = max(0, contents.unwritten - target.nbytes)
            contents.spoiled = spoiled or (contents.spoiled and not is_replaced)


def _is_view_of(tensor: torch.Tensor, result: Any) -> bool:
    """In inference mode, `reshape` and `contiguous` arrive whole, and are views only if they did not have to copy."""
    return not isinstance(result, torch.Tensor) or result.untyped_storage() is tensor.untyped_storage()


def _has_memory(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and tensor.layout == torch.strided


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [one for one in (value if isinstance(value, list | tuple) else [value]) if isinstance(one, torch.Tensor)]
