"""Using transformers and PEFT without their chatter. What it would say, our own accounting says with a cause.

Only the calling thread is silenced, so the rest of a program that uses us prints, logs and warns as before.
"""

import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import transformers

# Building a model patches torch's init functions, for the whole process.
_BUILDING = threading.RLock()


class _ThisThread(logging.Filter):
    """Drops this thread's log records. As a warning filter's pattern, it matches this thread's warnings."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.get_ident()

    def match(self, message: str = "") -> bool:
        return threading.get_ident() == self._thread

    def filter(self, record: logging.LogRecord) -> bool:
        return not self.match()


@contextmanager
def building() -> Iterator[None]:
    """Quiet, and one thread at a time."""
    ours = _ThisThread()
    filters: Any = warnings.filters

    def make_bar(factory: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if ours.match():
            return factory(*args, **kwargs | {"disable": True})
        return previous(factory, args, kwargs) if previous else factory(*args, **kwargs)

    with _BUILDING, ExitStack() as undo:
        filters.insert(0, entry := ("ignore", ours, Warning, None, 0))
        undo.callback(lambda: entry in filters and filters.remove(entry))
        for handler in transformers.utils.logging.get_logger().handlers:
            handler.addFilter(ours)
            undo.callback(handler.removeFilter, ours)
        previous = transformers.utils.logging.set_tqdm_hook(make_bar)
        undo.callback(transformers.utils.logging.set_tqdm_hook, previous)
        yield


@contextmanager
def using_peft() -> Iterator[None]:
    """PEFT starts each adapter with random numbers, which must not shift the caller's."""
    with building(), torch.random.fork_rng(devices=[]):
        if "peft" not in sys.modules and "kernels" not in sys.modules:
            _import_bitsandbytes_offline()
        yield


def _import_bitsandbytes_offline() -> None:
    """The optional kernels package makes bitsandbytes fetch code from the Hub on import, which we have no use for."""
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        with suppress(ImportError):
            import bitsandbytes  # noqa: F401
    finally:
        del sys.modules["kernels"]
