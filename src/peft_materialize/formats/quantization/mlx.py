"""MLX's affine format, as mlx-lm writes it: value = code · scale + bias, in groups along each row."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from .codes import PackedInts
from .dequantized import Dequantized
from .format import Format, Parts, Settings, Unsupported
from .scaled import Scaled

if TYPE_CHECKING:
    import torch

_STACK = re.compile(r"(?P<block>.*)\.switch_mlp\.(?P<layer>gate_proj|up_proj|down_proj)")
_MIXTRAL_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
# Signs of the models that mlx-lm rearranges as it converts. It moves the axes of convolutions, splits attention's
# kv_b_proj and fused experts, and in some of these models also adds 1 to each norm.
_REARRANGED = re.compile(r".*\.(embed_q|experts\.gate_proj|share_expert\.gate_proj|switch_mlp\.fc1)\.weight")


class Expert(Dequantized):
    """One matrix of a stack."""

    def __init__(self, stack: Scaled, index: int) -> None:
        super().__init__(stack.shape[1:], stack.shape[2], stack.dtype)
        self._stack, self._first_row = stack, index * stack.shape[1]

    def decode(self, first: int, last: int) -> torch.Tensor:
        return self._stack.decode(self._first_row + first, self._first_row + last)


def _check_mode(settings: Settings) -> None:
    if (mode := settings.get("mode", "affine")) != "affine":
        raise Unsupported(f"MLX's mode {mode}")


def read(parts: Parts, name: str, settings: Settings) -> None:
    source = parts.tensors[name]
    is_float_stack = name.endswith(".weight") and len(source.shape) > 2 and source.dtype != "U32"
    if _REARRANGED.fullmatch(name) or (is_float_stack and not isinstance(source, Dequantized)):
        raise Unsupported(f"MLX, in an arrangement of MLX's own ({name})")
    if not name.endswith(".scales"):
        return
    module = name.removesuffix(".scales")
    own = settings[module] if isinstance(settings.get(module), dict) else settings  # a layer may have its own
    _check_mode(own)
    words, scales, bits = parts.take(f"{module}.weight"), parts.take(name), int(own["bits"])
    codes, block = PackedInts(words, bits, words.shape[-1] * 32 // bits), (1, int(own["group_size"]))
    floats = Scaled(codes, scales, block, biases=parts.take(f"{module}.biases"), rounded_to=scales.dtype)
    parts.put(f"{module}.weight", floats)
    if len(floats.shape) > 2:
        _unstack(parts, module, floats)


def _unstack(parts: Parts, module: str, stack: Scaled) -> None:
    """mlx-lm stacks the experts that transformers' checkpoints store one by one."""
    if not (match := _STACK.fullmatch(module)):
        raise Unsupported(f"MLX, in an arrangement of MLX's own ({module})")
    block, layer = match["block"], match["layer"]
    layer = _MIXTRAL_NAMES[layer] if block.endswith("block_sparse_moe") else layer
    del parts.tensors[f"{module}.weight"]
    for index in range(stack.shape[0]):
        parts.put(f"{block}.experts.{index}.{layer}.weight", Expert(stack, index))


FORMAT = Format(read, _check_mode)
