"""Quantized tensors, read as floats: bitsandbytes (nf4, fp4, int8), block FP8 and MXFP4."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..errors import MaterializeError
from ..storage.files import decode, parse_object
from ..tensors.sources import CODES, FLOATS, Shape, Source, Stored, Tensors, byte_view, torch_dtype, transposed

if TYPE_CHECKING:
    import torch

_HINT = "pass the unquantized base"
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Dequantized(Source):
    """Decodes to fp32 in units of `unit` elements. `nominal` is the dtype that the config gives the model.

    `linear` says that it is (out, in), whatever kind of layer it came from.
    """

    nominal = "BF16"

    def __init__(
        self, shape: Shape, unit: int, decode_units: Callable[[int, int], torch.Tensor], linear: bool = False
    ) -> None:
        super().__init__(shape, "F32")
        self.linear = linear
        self._unit = unit
        self._decode_units = decode_units

    def read(self, start: int, stop: int) -> torch.Tensor:
        first = start // self._unit
        values = self._decode_units(first, -(-stop // self._unit)).reshape(-1)
        return values[start - first * self._unit : stop - first * self._unit]

    def transposed(self) -> Dequantized:
        result = Dequantized(self.shape[::-1], 1, transposed(self).read)
        result.nominal = self.nominal
        return result


def is_bitsandbytes_state(name: str) -> bool:
    return ".quant_state.bitsandbytes__" in name or name.endswith(".SCB")


def dequantized(tensors: Tensors, quantization: Any, config: dict[str, Any], label: str) -> Tensors:
    """Replace each group of packed values and scales with one float tensor."""
    settings = quantization if isinstance(quantization, dict) else {}
    method = settings.get("quant_method")
    if method is None and (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        method = "bitsandbytes"
    if quantization and method not in ("bitsandbytes", "fp8", "mxfp4"):
        raise MaterializeError(f"{label} is quantized with {method or quantization}, which cannot be undone", _HINT)
    result = dict(tensors)
    for name in tensors:
        try:
            if ".quant_state.bitsandbytes__" in name:
                _four_bit(result, name)
            elif name.endswith(".SCB"):
                _int8(result, name.removesuffix(".SCB"))
            elif method == "fp8" and name.endswith("_scale_inv"):
                _block_fp8(result, name.removesuffix("_scale_inv"), settings.get("weight_block_size"))
            elif method == "mxfp4" and name.endswith("_blocks"):
                _mxfp4(result, name.removesuffix("_blocks"))
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise MaterializeError(
                f"{label}: the {method} tensors around {name} are incomplete or of an unknown kind ({error})", _HINT
            ) from error
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    stated = [CODES.get(str(part.get(key))) for part in (config, text) for key in ("dtype", "torch_dtype")]
    for name, source in result.items():
        if isinstance(source, Dequantized):
            source.nominal = next((code for code in stated if code and code in FLOATS), "BF16")
        elif (
            source.dtype.startswith("F8")
            or name.endswith(".qweight")
            or (
                source.dtype in ("U8", "I8")
                and (method or name.endswith(".weight"))
                and len(source.shape) > 1
                and not name.endswith("bias")  # attention masks of old checkpoints
            )
        ):
            raise MaterializeError(
                f"{label}: {name} is quantized ({method or source.dtype}) in a way that cannot be undone", _HINT
            )
    return result


def _expect(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(what)


def _unpack(packed: torch.Tensor, table: torch.Tensor, high_first: bool) -> torch.Tensor:
    """Two table entries for each byte. Both are fetched as one 64-bit word, which halves the lookups."""
    import torch

    byte = torch.arange(256, device="cpu")
    pair = (table[byte >> 4], table[byte & 15])
    words = torch.stack(pair if high_first else pair[::-1], 1).view(torch.int64).view(-1)
    return words.index_select(0, packed.int()).view(torch.float32)


def _four_bit(tensors: Tensors, state_name: str) -> None:
    """value = table[nibble] · absmax[block]. With double quantization, absmax is coded the same way, plus an offset."""
    name = state_name.partition(".quant_state.")[0]
    raw = tensors.pop(state_name)
    data = raw.file.read(raw.offset, raw.numel) if isinstance(raw, Stored) else bytes(byte_view(raw.load()))
    state = parse_object(decode(data, state_name), state_name)
    packed, absmax, table = tensors[name], tensors.pop(f"{name}.absmax"), tensors.pop(f"{name}.quant_map")
    shape, block, dtype = tuple(map(int, state["shape"])), int(state["blocksize"]), CODES[state["dtype"]]
    size = math.prod(shape)
    _expect(packed.numel * packed.itemsize == (size + 1) // 2 and absmax.numel == -(-size // block), "wrong sizes")
    _expect(table.numel == 16 and block % (2 * packed.itemsize) == 0, "wrong table or block size")
    nested = None
    if "nested_blocksize" in state:
        nested = tensors.pop(f"{name}.nested_absmax"), tensors.pop(f"{name}.nested_quant_map")
        nested_block, nested_offset = int(state["nested_blocksize"]), float(state["nested_offset"])

    def decode_blocks(first: int, last: int) -> torch.Tensor:
        import torch

        scales = absmax.read(first, last)
        if nested:
            outer = nested[0].load()[torch.arange(first, last, device="cpu") // nested_block]
            scales = nested[1].load()[scales.int()] * outer + nested_offset
        step = block // 2 // packed.itemsize
        data = packed.read(first * step, min(last * step, packed.numel)).view(torch.uint8)
        values = _unpack(data, table.load().float(), high_first=True)
        if short := (last - first) * block - len(values):
            values = torch.nn.functional.pad(values, (0, short))
        # bitsandbytes rounds to the recorded dtype, so those are the weights that the adapter was trained against.
        return values.view(-1, block).mul_(scales.float()[:, None]).to(torch_dtype(dtype)).float()

    tensors[name] = Dequantized(shape, block, decode_blocks, linear=True)


def _int8(tensors: Tensors, module: str) -> None:
    """value = code · SCB[row] / 127"""
    codes, scales = tensors[f"{module}.weight"], tensors.pop(f"{module}.SCB")
    layout = tensors.pop(f"{module}.weight_format", None)
    _expect(layout is None or not layout.load().any(), "a tiled weight_format")
    rows, width = codes.shape
    _expect(codes.dtype == "I8" and scales.numel == rows, "wrong sizes")

    def decode_rows(first: int, last: int) -> torch.Tensor:
        values = codes.read(first * width, last * width).view(-1, width)
        return values.float() * scales.read(first, last).float()[:, None] * (1 / 127)

    tensors[f"{module}.weight"] = Dequantized(codes.shape, width, decode_rows, linear=True)


def _block_fp8(tensors: Tensors, name: str, block: Any) -> None:
    """value = code · scale[row // block rows, column // block columns], for each matrix of a stack."""
    codes, scales = tensors[name], tensors.pop(f"{name}_scale_inv")
    for unused in (name.removesuffix("weight") + "activation_scale", f"{name}_activation_scale"):
        tensors.pop(unused, None)
    *stack, rows, width = codes.shape
    count = math.prod(stack)
    tall, wide = (rows, width) if scales.numel == count else map(int, block or (128, 128))
    grid = (-(-rows // tall), -(-width // wide))
    _expect(codes.dtype in ("F8_E4M3", "F8_E5M2") and scales.numel == count * math.prod(grid), "wrong sizes")

    def decode_rows(first: int, last: int) -> torch.Tensor:
        import torch

        row = torch.arange(first, last, device="cpu")
        index = row // rows * grid[0] + row % rows // tall
        low, high = int(index[0]), int(index[-1]) + 1
        factors = scales.read(low * grid[1], high * grid[1]).float().view(-1, grid[1])
        if scales.dtype == "U8":  # an exponent alone
            factors = torch.exp2(factors - 127)
        factors = factors.repeat_interleave(wide, 1)[:, :width][index - low]
        return codes.read(first * width, last * width).view(-1, width).float().mul_(factors)

    tensors[name] = Dequantized(codes.shape, width, decode_rows)


def _mxfp4(tensors: Tensors, name: str) -> None:
    """value = e2m1[nibble] · 2^(scale − 127), in groups of 32. Each expert is stored transposed, so it is a unit."""
    blocks, scales = tensors[f"{name}_blocks"], tensors.pop(f"{name}_scales")
    experts, outputs, groups, group_bytes = blocks.shape
    _expect(scales.shape == blocks.shape[:3] and blocks.dtype == scales.dtype == "U8", "wrong sizes")
    inputs = groups * group_bytes * 2

    def decode_rows(first: int, last: int) -> torch.Tensor:
        """A row of the result is one group of inputs of one expert."""
        import torch

        table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32, device="cpu")
        parts = []
        for expert in range(first // groups, (last - 1) // groups + 1):
            wanted = slice(max(first - expert * groups, 0), last - expert * groups)
            cells = expert * outputs * groups, (expert + 1) * outputs * groups
            data = blocks.read(cells[0] * group_bytes, cells[1] * group_bytes).view(outputs, groups, -1)[:, wanted]
            powers = torch.exp2(scales.read(*cells).view(outputs, groups, 1)[:, wanted].float() - 127)
            values = _unpack(data.reshape(-1), table, high_first=False).view(outputs, -1, 2 * group_bytes)
            parts.append(values.mul_(powers).view(outputs, -1).T)
        return torch.cat(parts)

    del tensors[f"{name}_blocks"]
    tensors[name] = Dequantized((experts, inputs, outputs), 2 * group_bytes * outputs, decode_rows)
