"""MLX's affine format, as mlx-lm writes it: value = code · scale + bias, in groups along each row."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from .codes import PackedInts
from .dequantized import Dequantized
from .interface import Format, Parts, Settings, Unsupported
from .scaled import Scaled

if TYPE_CHECKING:
    import torch

_STACK = re.compile(r"(?P<block>.*)\.switch_mlp\.(?P<layer>gate_proj|up_proj|down_proj)")
_MIXTRAL_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
# Signs of the models that mlx-lm rearranges as it converts. It moves the axes of convolutions, splits attention's
# kv_b_proj and fused experts, and in some of these models also adds 1 to each norm.
_REARRANGED = re.compile(r".*\.(embed_q|experts\.gate_proj|share_expert\.gate_proj|switch_mlp\.fc1)\.weight")


class Expert(Dequantized):
    """One expert's matrix in a quantized stack of them."""

    def __init__(self, stack: Scaled, index: int) -> None:
        super().__init__(stack.shape[1:], stack.shape[2], stack.dtype)
        self._stack = stack
        self._first_row = index * stack.shape[1]

    def decode(self, first: int, last: int) -> torch.Tensor:
        return self._stack.decode(self._first_row + first, self._first_row + last)


def _check_mode(settings: Settings) -> None:
    mode = settings.get("mode", "affine")
    if mode != "affine":
        raise Unsupported(f"MLX's mode {mode}")


def _read(parts: Parts, name: str, settings: Settings) -> None:
    source = parts.tensors[name]
    is_float_stack = name.endswith(".weight") and len(source.shape) > 2 and source.dtype != "U32"
    if _REARRANGED.fullmatch(name) or (is_float_stack and not isinstance(source, Dequantized)):
        raise Unsupported(f"MLX, in an arrangement of MLX's own ({name})")
    if not name.endswith(".scales"):
        return
    module = name.removesuffix(".scales")
    if isinstance(settings.get(module), dict):  # this layer has settings of its own
        settings = settings[module]
    _check_mode(settings)
    words = parts.take(f"{module}.weight")
    scales = parts.take(name)
    bits = int(settings["bits"])
    codes = PackedInts(words, bits, words.shape[-1] * 32 // bits)
    block = (1, int(settings["group_size"]))
    floats = Scaled(codes, scales, block, biases=parts.take(f"{module}.biases"), rounded_to=scales.dtype)
    parts.put(f"{module}.weight", floats)
    if len(floats.shape) > 2:
        _unstack(parts, module, floats)


def _unstack(parts: Parts, module: str, stack: Scaled) -> None:
    """Split a stack of experts, which mlx-lm made, into the separate tensors of transformers' checkpoints."""
    match = _STACK.fullmatch(module)
    if not match:
        raise Unsupported(f"MLX, in an arrangement of MLX's own ({module})")
    block, layer = match.group("block", "layer")
    if block.endswith("block_sparse_moe"):
        layer = _MIXTRAL_NAMES[layer]
    del parts.tensors[f"{module}.weight"]
    for index in range(stack.shape[0]):
        parts.put(f"{block}.experts.{index}.{layer}.weight", Expert(stack, index))


FORMAT = Format(_read, _check_mode)
