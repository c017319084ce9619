"""Context managers that silence the logs, warnings and progress bars of transformers and PEFT.

Our own checks report the same problems, with their causes. Only the calling thread is silenced, so the rest of a
program that uses us prints, logs and warns as before.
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
    """A logging filter that drops the records of the thread that created it.

    It also serves as the message pattern of a warnings filter, where it matches all of that thread's warnings.
    """

    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.get_ident()

    def match(self, message: str = "") -> bool:
        return threading.get_ident() == self._thread

    def filter(self, record: logging.LogRecord) -> bool:
        return not self.match()


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence transformers in this thread, and let only one thread at a time build a model."""
    this_thread = _ThisThread()
    filters: Any = warnings.filters

    def make_bar(factory: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if this_thread.match():
            return factory(*args, **kwargs | {"disable": True})
        if previous_hook:
            return previous_hook(factory, args, kwargs)
        return factory(*args, **kwargs)

    with _BUILDING, ExitStack() as undo:
        ignore_rule = ("ignore", this_thread, Warning, None, 0)
        filters.insert(0, ignore_rule)
        undo.callback(lambda: ignore_rule in filters and filters.remove(ignore_rule))
        for handler in transformers.utils.logging.get_logger().handlers:
            handler.addFilter(this_thread)
            undo.callback(handler.removeFilter, this_thread)
        previous_hook = transformers.utils.logging.set_tqdm_hook(make_bar)
        undo.callback(transformers.utils.logging.set_tqdm_hook, previous_hook)
        yield


@contextmanager
def using_peft() -> Iterator[None]:
    """Do what `quiet_transformers` does, and restore torch's random state, which PEFT draws an adapter from."""
    with quiet_transformers(), torch.random.fork_rng(devices=[]):
        if "peft" not in sys.modules and "bitsandbytes" not in sys.modules:
            _import_bitsandbytes_offline()
        yield


def _import_bitsandbytes_offline() -> None:
    """Import bitsandbytes with the optional `kernels` package hidden, which would make it fetch code from the Hub."""
    # transformers may have imported it already, on loading a model.
    hidden = {name: sys.modules[name] for name in ["kernels"] if name in sys.modules}
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        with suppress(ImportError):
            import bitsandbytes  # noqa: F401
    finally:
        del sys.modules["kernels"]
        sys.modules.update(hidden)
