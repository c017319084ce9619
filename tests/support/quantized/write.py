"""Write the samples in this folder: a tiny model, as each quantizer's own library quantizes and saves it.

    PYTHONPATH=tests:$(scripts/quantizers-env writers) python tests/support/quantized/write.py LIBRARY
    PYTHONPATH=tests:$(scripts/quantizers-env old) python tests/support/quantized/write.py group_order

Beside each model, decoded.json has a digest of every matrix as that library's own decoder gives it.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import load_file
from support.cases import edit_json, read_json, weights
from support.quantizers import SAMPLE_SIZES, SAMPLES, compress, digest
from support.tiny_models import VOCAB, save_base

CALIBRATION = torch.randint(3, VOCAB, (16, 32), generator=torch.Generator().manual_seed(0))


def base(scratch, family="llama", dtype=torch.bfloat16):
    return save_base(family, scratch / f"{family}-{dtype}", dtype, **SAMPLE_SIZES[family])


def store(name, folder, decoded):
    assert decoded, name
    shutil.rmtree(SAMPLES / name, ignore_errors=True)
    (SAMPLES / name).mkdir()
    [model] = folder.glob("*.safetensors")
    shutil.copyfile(model, SAMPLES / name / "model.safetensors")
    for file in (folder / "config.json", *folder.glob("hf_quant_config.json")):
        shutil.copyfile(file, SAMPLES / name / file.name)
    digests = {key: digest(value) for key, value in sorted(decoded.items())}
    (SAMPLES / name / "decoded.json").write_text(json.dumps(digests, indent=1) + "\n")


def layers(folder, marker):
    """For each layer that has a tensor called `marker`: the name of its weight, and its tensors."""
    tensors = weights(folder)
    for prefix in [name.removesuffix(marker) for name in tensors if name.endswith(f".{marker}")]:
        yield f"{prefix}weight", {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def llmcompressor(scratch):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from llmcompressor import model_free_ptq

    for name, family, preset in (
        ("llmcompressor-fp8-dynamic", "llama", "FP8_DYNAMIC"),
        ("llmcompressor-int4-zero-points", "llama", "W4A16_ASYM"),
        ("llmcompressor-nvfp4-moe", "qwen3_moe", "NVFP4A16"),
    ):
        scheme, out = preset_name_to_scheme(preset, ["Linear"]), scratch / name
        if scheme.weights.group_size == 128:
            scheme.weights.group_size = 32
        model_free_ptq(
            base(scratch, family), out, scheme, ignore=["lm_head", "re:.*embed.*", "re:.*gate$"], device="cpu"
        )
        config = QuantizationConfig.model_validate(read_json(out / "config.json")["quantization_config"])
        [saved], codec = config.config_groups.values(), BaseCompressor.get_value_from_registry(config.format)
        store(name, out, {key: codec.decompress(parts, saved)["weight"] for key, parts in layers(out, "weight_scale")})


def group_order(scratch):
    folder = base(scratch)
    scheme = dict(num_bits=4, strategy="group", group_size=32, symmetric=False, actorder="group")
    store("compressed-tensors-group-order", folder, compress(folder, dict(weights=scheme)))


def auto_round(scratch):
    from auto_round import AutoRound
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear
    from awq.utils.packing_utils import dequantize_gemm

    def from_gptq(parts, bits):
        outputs, inputs = parts["qweight"].shape[1], len(parts["qweight"]) * 32 // bits
        layer = QuantLinear(bits, 32, inputs, outputs, False)
        assert not layer.load_state_dict(parts, strict=False).missing_keys
        return layer(torch.eye(inputs, dtype=torch.float16)).T

    def from_awq(parts, bits):
        return dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"], bits, 32).T

    for name, family, packing, bits, symmetric, decode in (
        ("auto-round-gptq-moe", "qwen3_moe", "auto_gptq", 4, True, from_gptq),
        ("auto-round-gptq-2bit", "llama", "auto_gptq", 2, False, from_gptq),
        ("auto-round-awq", "llama", "auto_awq", 4, False, from_awq),
        ("auto-round-awq-moe", "qwen3_moe", "auto_awq", 4, False, from_awq),
    ):
        options = dict(bits=bits, group_size=32, sym=symmetric, iters=0, disable_opt_rtn=True, device_map="cpu")
        AutoRound(str(base(scratch, family)), **options).quantize_and_save(str(scratch / name), format=packing)
        out = next((scratch / name).rglob("config.json")).parent
        store(name, out, {key: decode(parts, bits) for key, parts in layers(out, "qweight")})


def gptqmodel(scratch):
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # it needs two, and would take half the cores
    torch.compiler.set_stance("force_eager")  # compiling its decoder takes minutes
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    examples = [{"input_ids": row.tolist(), "attention_mask": [1] * len(row)} for row in CALIBRATION]
    for name, options in (
        ("gptqmodel-act-order", dict(bits=4, desc_act=True, act_group_aware=False, sym=False)),
        ("gptqmodel-v2-mixed-bits", dict(bits=3, sym=False, format="gptq_v2", dynamic={r"+:.*\.o_proj": {"bits": 8}})),
    ):
        folder = base(scratch, dtype=torch.float16)
        # A group with no negative weight has the zero point 0, which the first format has no room for.
        model = tf.AutoModelForCausalLM.from_pretrained(folder)
        model.model.layers[0].mlp.up_proj.weight.data[::3].abs_()
        model.save_pretrained(folder)
        settings = QuantizeConfig(group_size=32, device="cpu", offload_to_disk=False, pack_impl="original", **options)
        model = GPTQModel.load(str(folder), settings)
        model.quantize(examples, backend=BACKEND.TORCH)
        model.save(str(scratch / name))
        loaded = GPTQModel.load(str(scratch / name), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16).model
        quantized = {key: layer for key, layer in loaded.named_modules() if hasattr(layer, "qweight")}
        store(name, scratch / name, {f"{key}.weight": layer.dequantize_weight().T for key, layer in quantized.items()})


def modelopt(scratch):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    def decode(parts):
        codes, scale = parts["weight"], parts["weight_scale"]
        if codes.dtype != torch.uint8:
            return FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
        tensor = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
        return tensor.dequantize(scale=scale, double_scale=parts["weight_scale_2"], block_sizes={-1: 16})

    with_cache = mtq.update_quant_cfg_with_kv_cache_quant(mtq.FP8_DEFAULT_CFG, mtq.FP8_KV_CFG["quant_cfg"])
    for name, family, settings in (
        ("modelopt-fp8-kv-cache", "llama", with_cache),
        ("modelopt-nvfp4", "llama", mtq.NVFP4_DEFAULT_CFG),
        ("modelopt-nvfp4-moe", "qwen3_moe", mtq.NVFP4_DEFAULT_CFG),
    ):
        model = tf.AutoModelForCausalLM.from_pretrained(base(scratch, family), dtype=torch.bfloat16)
        mtq.quantize(model, settings, lambda model: model(CALIBRATION))
        export_hf_checkpoint(model, export_dir=scratch / name)
        store(name, scratch / name, {key: decode(parts) for key, parts in layers(scratch / name, "weight_scale")})


def mlx(scratch):
    from mlx_lm import convert

    def mixed(path, module):
        return {"bits": 6 if "attn" in path else 3, "group_size": 32}

    for name, family, options in (
        ("mlx-4bit", "llama", {}),
        ("mlx-mixed-bits-moe", "qwen3_moe", dict(q_group_size=32, quant_predicate=mixed)),
        ("mlx-8bit-mixtral", "mixtral", dict(q_group_size=32, q_bits=8)),
    ):
        folder, out = base(scratch, family), scratch / name
        config = read_json(folder / "config.json")  # mlx-lm reads the older keys
        older = dict(num_experts=config["num_local_experts"]) if family == "qwen3_moe" else {}
        edit_json(folder / "config.json", rope_theta=config["rope_parameters"]["rope_theta"], **older)
        convert(str(folder), str(out), quantize=True, **options)
        convert(str(out), str(scratch / f"{name}-floats"), dequantize=True)
        floats, decoded = load_file(scratch / f"{name}-floats" / "model.safetensors"), {}
        # The experts' names are those of the base that was converted.
        original = weights(folder)
        for key, _ in layers(out, "scales"):
            if ".switch_mlp." not in key:
                decoded[key] = floats[key]
                continue
            for index, matrix in enumerate(floats[key]):
                alike = [k for k, v in original.items() if f".experts.{index}." in k and v.shape == matrix.shape]
                decoded[min(alike, key=lambda k, matrix=matrix: (original[k] - matrix).norm())] = matrix
        store(name, out, decoded)


if __name__ == "__main__":
    libraries = {write.__name__: write for write in (llmcompressor, group_order, auto_round, gptqmodel, modelopt, mlx)}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):  # some leave logs behind
        libraries[sys.argv[1]](Path(scratch))
