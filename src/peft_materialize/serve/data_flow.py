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
    is_new: bool = False  # it was allocated during the reload, so it is none of the model's old tensors
    unwritten: int = 0  # bytes that nothing has written since they were allocated
    only_zeroed: int = 0  # bytes that were zeroed when they were allocated, and have got no values since
    spoiled: bool = False  # it was computed from unwritten bytes, or it got zeros in place of weights
    nonzero_before: int | None = None  # how many of an old tensor's values were not zero. Counted on first need

    @property
    def is_garbage(self) -> bool:
        """Whether the model must not compute with it."""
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
        """Keep torch from importing its compiler, which takes a second. Nothing is compiled in here."""
        return False

    def forget_names(self) -> None:
        """Forget which tensors were sent and where they went. Garbage that an earlier attempt left stays known."""
        self.sent.clear()
        self.copied_to_meta.clear()
        self.given_to_kernels.clear()
        for contents in self._memory.values():
            contents.names.clear()

    def sending(self, tensors: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the same tensors, each marked with its name. Computing them is not followed, which would be slow."""
        remaining = iter(tensors)
        while True:
            with _disable_current_modes():
                named = next(remaining, None)
                if named is None:
                    return
                name, tensor = named
                if tensor.untyped_storage().nbytes() > tensor.nbytes:  # such as a view of a whole mapped file
                    tensor = tensor.clone()
                self._memory[tensor.untyped_storage()] = Contents({name}, is_new=True)
            self.sent.add(name)
            yield name, tensor

    def contents(self, tensor: torch.Tensor) -> Contents:
        """Return what is known of the memory that a tensor lies in."""
        if not _has_memory(tensor):
            return Contents()
        return self._memory.get(tensor.untyped_storage()) or Contents()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operation = func.overloadpacket
        loses_weights = False
        if operation is aten.copy_ and isinstance(args[1], torch.Tensor):
            target, source = args[:2]
            if target.is_meta and self._redirect_copy(target, source):
                return target
            if _is_same_view(target, source):  # such a copy writes nothing
                return func(*args, **kwargs)
            loses_weights = self._would_zero_old_weights(target, source)

        result = func(*args, **kwargs)

        if operation in _ALLOCATING:
            if _has_memory(result):
                self._memory[result.untyped_storage()] = Contents(is_new=True, unwritten=result.nbytes)
        elif operation is aten.zero_ and self._is_just_allocated(result):
            self._memory[result.untyped_storage()] = Contents(is_new=True, only_zeroed=result.nbytes)
        elif operation not in _TAKING_ONLY_A_SHAPE and not (func.is_view and _is_view_of(args[0], result)):
            self._pass_on(func, args, kwargs, result)
        if loses_weights:
            self.contents(result).spoiled = True
        return result

    def _redirect_copy(self, target: torch.Tensor, source: torch.Tensor) -> bool:
        """Note a copy to the meta device, and return whether `redirect` has carried it out elsewhere."""
        self.copied_to_meta |= self.contents(source).names
        if source.is_meta:
            return False
        with self:  # torch leaves the mode while it dispatches
            return self.redirect(target, source)

    def _is_just_allocated(self, tensor: torch.Tensor) -> bool:
        """Return whether the tensor is a whole block of new memory, of which nothing has been written."""
        return _has_memory(tensor) and 0 < self.contents(tensor).unwritten == tensor.nbytes == _block_size(tensor)

    def _would_zero_old_weights(self, target: torch.Tensor, source: torch.Tensor) -> bool:
        """Return whether a copy into one of the model's tensors brings zeros where a part of the layer is missing.

        From 0.34 on, vLLM zeroes each layer that it builds. What the loader leaves out is then either padding, which
        was zero in the old tensor too, or a part that never arrived, where the old tensor had weights.
        """
        only_zeroed = self.contents(source).only_zeroed
        if not only_zeroed or not _has_memory(target) or target.nbytes < _block_size(target):
            return False
        old = self._memory.setdefault(target.untyped_storage(), Contents())
        if old.is_new or target.shape != source.shape:
            return False
        if old.nonzero_before is None:
            old.nonzero_before = _count_nonzero(target)
        newly_zero = old.nonzero_before - _count_nonzero(source)
        return newly_zero * source.element_size() > only_zeroed / 2

    def _pass_on(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Give the memory that an operation wrote what is known of the memory that it read."""
        read, written = _read_and_written(func, args, kwargs)
        sources = [self.contents(tensor) for tensor in read]
        names = set[str]().union(*(source.names for source in sources))
        read_garbage = any(source.is_garbage for source in sources)
        read_only_zeroed = sum(source.only_zeroed for source in sources)
        if func.namespace != "aten":
            self.given_to_kernels |= names
        for target in written or _tensors_in(result):
            if not _has_memory(target):
                continue
            contents = self._memory.setdefault(target.untyped_storage(), Contents(is_new=not written))
            is_replaced = func.overloadpacket in _OVERWRITING and target.nbytes >= _block_size(target)
            contents.names |= names
            contents.unwritten = max(0, contents.unwritten - target.nbytes)
            contents.only_zeroed = max(0, contents.only_zeroed - target.nbytes) + min(read_only_zeroed, target.nbytes)
            contents.spoiled = read_garbage or (contents.spoiled and not is_replaced)


def _read_and_written(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Split an operation's tensor arguments into those that it reads and those that it writes."""
    read: list[torch.Tensor] = []
    written: list[torch.Tensor] = []
    for position, parameter in enumerate(func._schema.arguments):
        value = args[position] if position < len(args) else kwargs.get(parameter.name)
        if parameter.alias_info and parameter.alias_info.is_write:
            written += _tensors_in(value)
        else:
            read += _tensors_in(value)
    return read, written


def _is_view_of(tensor: torch.Tensor, result: Any) -> bool:
    """Return whether a result shares the tensor's memory. In inference mode, `reshape` may have copied it."""
    return not isinstance(result, torch.Tensor) or result.untyped_storage() is tensor.untyped_storage()


def _is_same_view(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not _has_memory(first) or not _has_memory(second) or first.untyped_storage() is not second.untyped_storage():
        return False
    return first.data_ptr() == second.data_ptr() and first.shape == second.shape and first.stride() == second.stride()


def _count_nonzero(tensor: torch.Tensor) -> int:
    if tensor.element_size() == 1:  # FP8 has no such kernel
        tensor = tensor.view(torch.uint8)
    return int(torch.count_nonzero(tensor))


def _block_size(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes()


def _has_memory(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and tensor.layout == torch.strided


def _tensors_in(value: Any) -> list[torch.Tensor]:
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, torch.Tensor)]
