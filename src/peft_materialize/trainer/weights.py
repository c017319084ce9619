"""The weights under the adapter: a fingerprint of each, and the values of those that were trained all the same."""

import importlib
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from peft_materialize.common.files.digests import digest_of
from peft_materialize.common.files.publish import new_file
from peft_materialize.merge.inputs.adapters.keys import normal_key, parameter_name
from peft_materialize.merge.inputs.adapters.record import UNSAVED_WEIGHTS, Fingerprint

from .live_model import LiveModel

_RUNS, _RUN_LENGTH = 4, 32
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@dataclass
class Weights:
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)
    unsaved: dict[str, torch.Tensor] = field(default_factory=dict)  # trained, though they are not the adapter's


def look_at_weights(
    model: LiveModel, at_start: Weights | None, keep_step: Callable[[], None], keep_unsaved: bool
) -> Weights:
    """Empty for a full fine-tune, which saves every weight."""
    weights, adapters = Weights(), set(getattr(model.inner, "peft_config", ()))
    if not adapters:
        return weights
    for key, tensor, is_trained in _whole_tensors(model.outer, model.inner, None, adapters, keep_step):
        name = parameter_name(normal_key(key))
        now = weights.fingerprints[name] = _fingerprint(name, tensor, model)
        if at_start and (then := at_start.fingerprints.get(name)) and then.values != now.values:
            now.at_start = then.values if then.starts == now.starts else b""
        # A buffer, such as a batch norm's mean, is trained without a gradient.
        now.is_trained = bool(now.at_start) if is_trained is None else is_trained
        if now.is_trained and keep_unsaved:
            weights.unsaved[name] = tensor.to("cpu", copy=True).contiguous()
    return weights


def _whole_tensors(
    module: Any, inner: Any, prefix: str | None, adapters: set[str], keep_step: Callable[[], None]
) -> Iterator[tuple[str, torch.Tensor, bool | None]]:
    """Each float tensor of the base, gathered until the next is asked for, and whether it has a gradient.

    That is None for a buffer. `prefix` is None until the walk has reached `inner`.
    """
    prefix = "" if module is inner else prefix
    with _flat_weights_gathered(module, keep_step):
        for name, parameter in list(module._parameters.items()) if prefix is not None else ():
            is_quantized = parameter is None or parameter.dtype not in _FLOATS or hasattr(parameter, "quant_state")
            if not is_quantized and name not in adapters and name != "_flat_param":
                with _zero3_weight_gathered(parameter, keep_step):
                    yield f"{prefix}{name}", _whole(parameter.detach(), keep_step), parameter.requires_grad
        for name, buffer in module._buffers.items() if prefix is not None else ():
            if buffer is not None and buffer.dtype in _FLOATS and name not in module._non_persistent_buffers_set:
                yield f"{prefix}{name}", _whole(buffer, keep_step), None
        for name, child in module._modules.items():
            if child is not None and name not in adapters:
                yield from _whole_tensors(
                    child, inner, prefix if prefix is None else f"{prefix}{name}.", adapters, keep_step
                )


def _flat_weights_gathered(module: Any, keep_step: Callable[[], None]) -> AbstractContextManager[Any]:
    if not isinstance(module, FullyShardedDataParallel):
        return nullcontext()
    keep_step()
    return FullyShardedDataParallel.summon_full_params(module, recurse=False, writeback=False)


def _zero3_weight_gathered(parameter: Any, keep_step: Callable[[], None]) -> AbstractContextManager[Any]:
    if not hasattr(parameter, "ds_id"):
        return nullcontext()
    keep_step()
    gathered: AbstractContextManager[Any] = importlib.import_module("deepspeed").zero.GatheredParameters([parameter])
    return gathered


def _whole(tensor: torch.Tensor, keep_step: Callable[[], None]) -> torch.Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    keep_step()
    return tensor.full_tensor()


def _fingerprint(name: str, tensor: torch.Tensor, model: LiveModel) -> Fingerprint:
    """A run in each quarter of the rows, and in the row of each added token, which a script may have set by hand."""
    matrix = tensor.reshape(-1, tensor.shape[-1]) if tensor.dim() and tensor.numel() else tensor.reshape(1, -1)
    (count, columns), places = matrix.shape, random.Random(digest_of(name))
    length = min(_RUN_LENGTH, columns)
    rows = [int((quarter + places.random()) * count / _RUNS) for quarter in range(_RUNS)]
    rows += model.added_tokens if count == model.vocabulary_size else []
    runs = sorted({(row, places.randint(0, columns - length)) for row in rows})
    values = torch.cat([matrix[row, column : column + length] for row, column in runs]).float().cpu()
    starts = [row * columns + column for row, column in runs]
    return Fingerprint(list(tensor.shape), starts, values.numpy().astype("<f4").tobytes())


def save_unsaved(tensors: dict[str, torch.Tensor], checkpoint: Path) -> None:
    """Without those that PEFT has saved after all, as it does biases and resized embeddings on request."""
    saved = {
        parameter_name(normal_key(key))
        for file in checkpoint.glob("**/adapter_model.safetensors")
        for key in safe_open(file, "pt").keys()  # noqa: SIM118 (it is no dict)
    }
    if unsaved := {name: tensor for name, tensor in tensors.items() if name not in saved}:
        with new_file(checkpoint / UNSAVED_WEIGHTS, lambda path: True, "remove it") as staged:
            save_file(unsaved, staged, {"format": "pt"})
