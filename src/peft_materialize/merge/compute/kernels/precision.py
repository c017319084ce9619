"""Exact fp32 arithmetic in this thread, with torch's settings left as the caller has them for every other."""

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
_SUMS = (_aten.addmm.default, _aten.addmm_.default, _aten.baddbmm.default)
_SETTING_THREADS = threading.Lock()


def _product(left: Tensor, right: Tensor) -> Tensor:
    """By a route that torch's precision settings do not reach."""
    if left.is_cpu:
        return torch.from_numpy(numpy.matmul(left.detach().numpy(), right.detach().numpy()))
    return (left.double() @ right.double()).float()


class _FullPrecision(TorchDispatchMode):
    """Unlike the switch for TF32, a mode belongs to one thread."""

    def __init__(self, device_types: list[str]) -> None:
        super().__init__()
        self._device_types = device_types

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            func not in _PRODUCTS + _SUMS
            or args[-1].dtype != torch.float32
            or args[-1].device.type not in self._device_types
        ):
            return func(*args, **kwargs)
        result = _product(*args[-2:])
        if func in _SUMS:
            result *= kwargs.get("alpha", 1)
            if beta := kwargs.get("beta", 1):
                result += beta * args[0]
        return args[0].copy_(result) if func is _aten.addmm_.default else result


def _devices_that_round() -> list[str]:
    """Most CPUs ignore the setting. Those keep torch's own BLAS, since another may add in another order."""
    backends = {"cuda": torch.backends.cuda.matmul, "cpu": torch.backends.mkldnn.matmul}  # type: ignore[attr-defined]
    asked = [kind for kind, backend in backends.items() if backend.fp32_precision not in ("none", "ieee")]
    if "cpu" in asked:
        needs_all_digits = torch.full((64, 64), 1 + 2.0**-20, dtype=torch.float32, device="cpu")
        if (needs_all_digits @ torch.eye(64, dtype=torch.float32, device="cpu")).equal(needs_all_digits):
            asked.remove("cpu")
    return asked


def _use_one_thread() -> None:
    """torch sets the count for this thread and for all later ones, so another thread sets theirs back."""
    with _SETTING_THREADS:
        if (usual := torch.get_num_threads()) > 1:
            torch.set_num_threads(1)
            with ThreadPoolExecutor(1) as other:
                other.submit(torch.set_num_threads, usual)


@contextmanager
def exact_arithmetic(single_threaded: bool = False) -> Iterator[None]:
    """fp32 products without TF32 or autocast. A worker of our pool keeps to one thread, as each has its own core."""
    if single_threaded:
        _use_one_thread()
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        rounding = _devices_that_round()
        with _FullPrecision(rounding) if rounding else nullcontext():
            yield
