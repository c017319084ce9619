"""Recomputes the factors that PiSSA and OLoRA took out of a weight before training.

They come from an SVD or a QR of the whole weight, which takes far longer than the merge. So they are kept in the cache
for the run's other checkpoints, as safetensors files.
"""

import hashlib
from contextlib import suppress

import peft
import safetensors
import torch
from safetensors.torch import load, save

from peft_materialize.common.files.cache_folder import cache_folder, cache_root
from peft_materialize.common.files.digests import digest_of, sha256_of
from peft_materialize.common.files.disk import replace_file
from peft_materialize.formats.tensors.dtypes import byte_view

FACTORS = "factors-v1"
METHODS = ("pissa", "olora")


def residual(weight: torch.Tensor, method: str, rank: int, scale: float) -> torch.Tensor:
    """Return what the initialization left of a linear layer's weight: W − scale · B₀·A₀."""
    content = hashlib.sha256(byte_view(weight)).hexdigest()
    name = digest_of([content, list(weight.shape), method, rank, scale, peft.__version__])
    factors = _recalled(name)
    if factors is None:
        factors = _initialised(weight, method, rank, scale)
        data = save(factors)
        with suppress(OSError):
            replace_file(cache_folder(FACTORS) / f"{name}.{sha256_of(data)}", data)
    return weight - scale * factors["b"] @ factors["a"]


def _recalled(name: str) -> dict[str, torch.Tensor] | None:
    """Return the stored factors, or None. A file's suffix is its own sha256, so that damage is noticed."""
    for path in (cache_root() / FACTORS).glob(f"{name}.*"):
        with suppress(OSError, safetensors.SafetensorError):
            data = path.read_bytes()
            if path.suffix == f".{sha256_of(data)}":
                return load(data)
    return None


def _initialised(weight: torch.Tensor, method: str, rank: int, scale: float) -> dict[str, torch.Tensor]:
    """Let PEFT initialize a LoRA on this weight, and return its factors."""
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)
    config = peft.LoraConfig(r=rank, lora_alpha=scale * rank, target_modules=["0"], init_lora_weights=method)
    adapted = peft.inject_adapter_in_model(config, torch.nn.Sequential(layer))[0]
    return {
        "a": adapted.lora_A["default"].weight.data.contiguous(),
        "b": adapted.lora_B["default"].weight.data.contiguous(),
    }
