"""Where the arithmetic runs."""

import importlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import MaterializeError


def open_device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    hint = "use --device cpu, or a machine and a build of torch that have one"
    if kind == "npu":
        try:
            importlib.import_module("torch_npu")  # importing it registers the device
        except ImportError as error:
            raise MaterializeError("--device npu needs the torch_npu package, which is missing", hint) from error
    module = torch.get_device_module(kind)
    if not module.is_available() or int(index or 0) >= module.device_count():
        raise MaterializeError(f"--device {name}: torch finds no such device", hint)
    return torch.device(name)


class _Settings:
    """torch's settings are global, so the first worker in sets them and the last one out restores them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    @contextmanager
    def exact_arithmetic(self, single_threaded: bool) -> Iterator[None]:
        """fp32 products without TF32 or autocast. A worker of a pool keeps to one thread, as each has its own core."""
        backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
        with self._lock:
            if not self._users:
                self._threads, self._precisions = torch.get_num_threads(), [b.fp32_precision for b in backends]
                for backend in backends:
                    backend.fp32_precision = "ieee"
            self._users += 1
            if single_threaded:
                torch.get_num_threads()  # a thread's first call resets its count
                torch.set_num_threads(1)
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    torch.set_num_threads(self._threads)
                    for backend, precision in zip(backends, self._precisions, strict=True):
                        backend.fp32_precision = precision


exact_arithmetic = _Settings().exact_arithmetic
