"""Makes torch multiply in full fp32 in the calling thread, even if the program has turned on TF32 or autocast.

A merge may run inside a trainer or a server, so the settings of all other threads stay as they are.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_PRODUCTS = (_aten.mm.default, _aten.bmm.default)
_PRODUCTS_WITH_SUM = (_aten.addmm.default, _aten.addmm_.default, _aten.baddbmm.default)
_SETTING_THREADS = threading.Lock()


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two fp32 matrices in a way that torch's precision settings do not affect."""
    if left.is_cpu:
        return torch.from_numpy(numpy.matmul(left.detach().numpy(), right.detach().numpy()))
    return (left.double() @ right.double()).float()


class _FullPrecision(TorchDispatchMode):
    """Redirects fp32 matrix products to `_product`. Unlike torch's switch for TF32, a mode affects only one thread."""

    def __init__(self, device_types: list[str]) -> None:
        super().__init__()
        self._device_types = device_types

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            func not in _PRODUCTS + _PRODUCTS_WITH_SUM
            or args[-1].dtype != torch.float32
            or args[-1].device.type not in self._device_types
        ):
            return func(*args, **kwargs)
        result = _product(*args[-2:])
        if func in _PRODUCTS_WITH_SUM:
            result *= kwargs.get("alpha", 1)
            beta = kwargs.get("beta", 1)
            if beta:
                result += beta * args[0]
        return args[0].copy_(result) if func is _aten.addmm_.default else result


def _devices_with_reduced_precision() -> list[str]:
    """Return the device types on which torch now multiplies fp32 matrices with fewer bits."""
    backends = {"cuda": torch.backends.cuda.matmul, "cpu": torch.backends.mkldnn.matmul}  # type: ignore[attr-defined]
    asked = [kind for kind, backend in backends.items() if backend.fp32_precision not in ("none", "ieee")]
    # Most CPUs ignore the setting. There we keep torch's own BLAS, since numpy's may add in another order.
    if "cpu" in asked:
        needs_all_digits = torch.full((64, 64), 1 + 2.0**-20, dtype=torch.float32, device="cpu")
        if (needs_all_digits @ torch.eye(64, dtype=torch.float32, device="cpu")).equal(needs_all_digits):
            asked.remove("cpu")
    return asked


def _use_one_thread() -> None:
    """Limit torch to one thread for the calling thread only.

    `set_num_threads` also sets the default for threads that start later, so we restore that from a temporary thread.
    """
    with _SETTING_THREADS:
        usual = torch.get_num_threads()
        if usual > 1:
            torch.set_num_threads(1)
            with ThreadPoolExecutor(1) as other:
                other.submit(torch.set_num_threads, usual)


@contextmanager
def exact_arithmetic(single_threaded: bool = False) -> Iterator[None]:
    """Run the block without gradients, TF32 or autocast.

    With `single_threaded`, the calling thread stops using torch's own threads, for good. Our pool's workers do that,
    since there is already one for each core.
    """
    if single_threaded:
        _use_one_thread()
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        device_types = _devices_with_reduced_precision()
        with _FullPrecision(device_types) if device_types else nullcontext():
            yield
