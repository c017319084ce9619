"""The base as `--quantize fp8` would write it, so that a logit check does not take FP8's own error for training."""

import copy

import torch
from msgspec import structs

from peft_materialize.formats.tensors.dtypes import torch_dtype
from peft_materialize.formats.tensors.sources import Computed
from peft_materialize.merge.compute.kernels.kernel import Kernel
from peft_materialize.merge.compute.plan import Change, Plan, PlannedTensor
from peft_materialize.merge.inputs.base import Base


class _ThroughFp8(Computed):
    def __init__(self, codes: PlannedTensor, scales: PlannedTensor, kernel: Kernel) -> None:
        super().__init__(codes.shape, "F32")
        self._codes, self._scales, self._kernel = codes, scales, kernel

    def compute(self) -> torch.Tensor:
        values = self._kernel.load(self._codes).float() * self._kernel.load(self._scales).float()
        return values.to(torch_dtype(self._scales.dtype)).float()  # as the output is read


def quantized_alike(base: Base, plan: Plan, kernel: Kernel) -> Base:
    """The base itself, unless the plan writes FP8."""

    def unedited(name: str) -> PlannedTensor:
        """A change with no edits is rounded in the way of a real one."""
        changes = (Change(()),) if name.removesuffix("_scale") in plan.changed else ()
        return structs.replace(plan.tensors[name], changes=changes)

    rounded = {
        name: _ThroughFp8(unedited(name), unedited(f"{name}_scale"), kernel)
        for name, tensor in plan.tensors.items()
        if tensor.fp8 and name in base.tensors and base.tensors[name].shape == tensor.shape
    }
    if not rounded:
        return base
    alike = copy.copy(base)
    alike.tensors = base.tensors | rounded
    return alike
