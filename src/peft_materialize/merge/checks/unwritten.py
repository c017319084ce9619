"""Models for a check to run that are written nowhere. Each tensor is computed from a plan when it is read."""

import copy

import torch
from msgspec import structs

from peft_materialize.common.locations.side_files import side_object
from peft_materialize.formats.tensors.dtypes import torch_dtype
from peft_materialize.formats.tensors.sources import Computed, Source
from peft_materialize.merge.compute.kernels.kernel import Kernel
from peft_materialize.merge.compute.plan import Change, Plan, PlannedTensor
from peft_materialize.merge.inputs.base import CONFIG, Base


class _Planned(Computed):
    """A tensor as the merge would write it."""

    def __init__(self, tensor: PlannedTensor, kernel: Kernel) -> None:
        super().__init__(tensor.shape, tensor.dtype)
        self._tensor = tensor
        self._kernel = kernel

    def compute(self) -> torch.Tensor:
        return self._kernel.load(self._tensor)


class _ThroughFp8(Computed):
    """A matrix that is quantized to FP8 and decoded again."""

    def __init__(self, codes: PlannedTensor, scales: PlannedTensor, kernel: Kernel) -> None:
        super().__init__(codes.shape, "F32")
        self._codes = codes
        self._scales = scales
        self._kernel = kernel

    def compute(self) -> torch.Tensor:
        values = self._kernel.load(self._codes).float() * self._kernel.load(self._scales).float()
        return values.to(torch_dtype(self._scales.dtype)).float()  # as the output is read


def merged_model(base: Base, float_plan: Plan, kernel: Kernel) -> Base:
    """Return the model that a merge into `base` would write before `--quantize`."""
    tensors: dict[str, Source] = {}
    for name, tensor in float_plan.tensors.items():
        tensors[name] = tensor.source if tensor.is_copy else _Planned(tensor, kernel)
    model = _with_tensors(base, tensors)
    model.config = side_object(float_plan.side_files, CONFIG)
    return model


def merged_model_in_fp8(model: Base, plan: Plan, kernel: Kernel) -> Base:
    """Return `model`, which `merged_model` gave, with the matrices that `plan` writes in FP8."""
    tensors = dict(model.tensors)
    for name in _fp8_matrices(model, plan):
        tensors[name] = _ThroughFp8(plan.tensors[name], plan.tensors[f"{name}_scale"], kernel)
    return _with_tensors(model, tensors)


def base_in_fp8(base: Base, plan: Plan, kernel: Kernel) -> Base:
    """Return the base as `--quantize fp8` would write it, or the base itself if the plan writes no FP8.

    With it, a logit check does not take FP8's own error for training.
    """
    matrices = _fp8_matrices(base, plan)
    if not matrices:
        return base
    tensors = dict(base.tensors)
    for name in matrices:
        # A change with no edits is rounded in the way of a real one.
        changes = (Change(()),) if name in plan.changed else ()
        codes = structs.replace(plan.tensors[name], changes=changes)
        scales = structs.replace(plan.tensors[f"{name}_scale"], changes=changes)
        tensors[name] = _ThroughFp8(codes, scales, kernel)
    return _with_tensors(base, tensors)


def _fp8_matrices(model: Base, plan: Plan) -> list[str]:
    """Return the names of the model's tensors that the plan writes as FP8 codes of the same shape."""
    return [
        name
        for name, tensor in plan.tensors.items()
        if tensor.fp8 and name in model.tensors and model.tensors[name].shape == tensor.shape
    ]


def _with_tensors(base: Base, tensors: dict[str, Source]) -> Base:
    other = copy.copy(base)
    other.tensors = tensors
    return other
