"""Quantized bases: those that compressed-tensors writes here, and the stored samples of heavier libraries."""

import functools
import hashlib
import importlib.util
import os
import shutil
import sys
from pathlib import Path

import torch
import transformers as tf

from support.cases import edit_json, edit_tensors, need
from support.tiny_models import FAMILIES

SAMPLES = Path(__file__).resolve().parent / "quantized"
SIZES = dict(hidden_size=64, intermediate_size=128, num_attention_heads=2, num_key_value_heads=1, head_dim=32)
SAMPLE_SIZES = {
    "llama": SIZES | dict(num_hidden_layers=1),
    "qwen3_moe": SIZES | dict(num_hidden_layers=1, num_experts=2, moe_intermediate_size=32),
    "mixtral": SIZES | dict(num_hidden_layers=1, num_local_experts=2, intermediate_size=32),
}


def digest(values):
    """Of the values alone, whatever their dtype and the sign of their zeros."""
    return hashlib.sha256((values.detach().float() + 0.0).contiguous().numpy().tobytes()).hexdigest()[:16]


def sample(one, name):
    """Put a stored sample in place of a case's base. Its tokenizer stays."""
    shutil.copytree(SAMPLES / name, one.base, dirs_exist_ok=True, ignore=shutil.ignore_patterns("decoded.json"))
    return one


@functools.cache
def _library_is_there():
    kept = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "peft-materialize-dev", "quantizers-tests")
    sys.path.append(str(kept))
    tf.utils.is_compressed_tensors_available.cache_clear()
    return importlib.util.find_spec("compressed_tensors")


def need_compressed_tensors():
    need(_library_is_there(), "compressed-tensors (run scripts/quantizers-env)")


def is_projection(name):
    return name.endswith(("_proj.weight", ".w1.weight", ".w2.weight", ".w3.weight")) and "vis" not in name


def scheme_of(description):
    """From the name of a preset, or from a scheme's fields."""
    need_compressed_tensors()
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme

    is_preset = isinstance(description, str)
    scheme = (
        preset_name_to_scheme(description, ["Linear"])
        if is_preset
        else QuantizationScheme(targets=["Linear"], **description)
    )
    scheme.format = infer_module_format(torch.nn.Linear, scheme).value
    return scheme


def _codec(scheme):
    from compressed_tensors.compressors import BaseCompressor

    return BaseCompressor.get_value_from_registry(scheme.format)


def compressed_parts(weight, scheme):
    return _codec(scheme).compress(_calibrated(weight, scheme), scheme)


def compression_config(schemes, ignore):
    from compressed_tensors.quantization import QuantizationConfig

    return QuantizationConfig(
        config_groups={f"group_{number}": scheme for number, scheme in enumerate(schemes)},
        format=schemes[0].format if len({scheme.format for scheme in schemes}) == 1 else "mixed-precision",
        quantization_status="compressed",
        ignore=list(ignore),
    ).model_dump(mode="json")


def compress(folder, *descriptions, choose=lambda name: 0, ignore=("lm_head", "re:.*gate$")):
    """Quantize a model in place, as llm-compressor's data-free path does. Returns the library's decoded matrices.

    `choose` gives the number of a tensor's scheme.
    """
    schemes, decoded = list(map(scheme_of, descriptions)), {}

    def quantize(tensors):
        for name in list(filter(is_projection, tensors)):
            scheme = schemes[choose(name)]
            parts = compressed_parts(tensors.pop(name), scheme)
            decoded[name] = _codec(scheme).decompress(parts, scheme)["weight"]
            tensors |= {name.removesuffix("weight") + part: value for part, value in parts.items()}

    edit_tensors(folder / "model.safetensors", quantize)
    edit_json(folder / "config.json", quantization_config=compression_config(schemes, ignore))
    return decoded


def _calibrated(weight, scheme):
    """A layer's state with scales from each block's least and greatest value."""
    from compressed_tensors.quantization import initialize_module_for_quantization, utils

    layer, args = torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype), scheme.weights
    initialize_module_for_quantization(layer, scheme, force_zero_point=False)
    state = {name: torch.ones_like(value) for name, value in layer.state_dict().items()} | {"weight": weight}
    rows, width = weight.shape
    block = (rows, width) if args.strategy == "tensor" else args.block_structure or (1, args.group_size or width)
    if "weight_g_idx" in state:
        order = torch.randperm(width)
        state["weight_g_idx"], weight = (order.argsort() // args.group_size).int(), weight[:, order]
    low, high = (
        sign * torch.nn.functional.max_pool2d(sign * weight[None], block, ceil_mode=True)[0] for sign in (-1, 1)
    )
    if "weight_global_scale" in state:
        state["weight_global_scale"] = utils.generate_gparam(low.min(), high.max())
    scale, zero = utils.calculate_qparams(low, high, args, state.get("weight_global_scale"))
    state["weight_scale"] = scale.view_as(state["weight_scale"])
    return state | ({} if args.symmetric else {"weight_zero_point": zero.view_as(state["weight_scale"])})


def load_compressed(family, folder):
    """By transformers and compressed-tensors, as a trainer would, and then in fp32."""
    need_compressed_tensors()
    settings = tf.CompressedTensorsConfig(dequantize=True)
    model, report = FAMILIES[family][0].from_pretrained(
        folder, quantization_config=settings, dtype=torch.bfloat16, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    config = tf.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    plain = FAMILIES[family][0].from_config(config, dtype=torch.float32)
    plain.load_state_dict({name: model.state_dict()[name] for name in plain.state_dict()})
    return plain.eval()


def to_block_fp8(one, block):
    def quantize(tensors):
        for name in [name for name in tensors if "_proj" in name]:
            rows, columns = tensors[name].shape
            scales = torch.rand(-(-rows // block), -(-columns // block)) * 1e-3 + 1e-3
            spread = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[:rows, :columns]
            tensors[name], tensors[f"{name}_scale_inv"] = (tensors[name] / spread).to(torch.float8_e4m3fn), scales
            exact[name] = tensors[name].float() * spread

    exact = {}
    edit_tensors(one.base / "model.safetensors", quantize)
    settings = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[block, block])
    edit_json(one.base / "config.json", quantization_config=settings)
    return exact


def to_mxfp4(one):
    def quantize(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(118, 121, (experts, outputs, inputs // 32), dtype=torch.uint8)

    edit_tensors(one.base / "model.safetensors", quantize)
    edit_json(
        one.base / "config.json", quantization_config=dict(quant_method="mxfp4", modules_to_not_convert=["lm_head"])
    )


def decoded_by_bitsandbytes(quantized, floats):
    """Gives the model `floats` the values that bitsandbytes decodes each quantized layer to."""
    from bitsandbytes import functional

    for name, layer in quantized.named_modules():
        weight = getattr(layer, "weight", None)
        if getattr(weight, "quant_state", None):
            values = functional.dequantize_4bit(weight.data, weight.quant_state).float()
        elif getattr(weight, "SCB", None) is not None:
            values = functional.int8_vectorwise_dequant(weight.data, weight.SCB)
        else:
            continue
        plain = floats.get_submodule(name)
        plain.weight.data = values if isinstance(plain, torch.nn.Linear) else values.T.contiguous()
    return floats
