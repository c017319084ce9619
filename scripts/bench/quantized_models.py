"""Quantized checkpoints of real shapes. compressed-tensors quantizes one matrix of each shape, which is then repeated.

python quantized_models.py FOLDER KIND   makes FOLDER/base and FOLDER/lora
"""

import sys
from pathlib import Path

import models
import torch

from peft_materialize.formats.tensors.dtypes import DTYPES, code_of

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.quantizers import compressed_parts, compression_config, scheme_of

# kind -> the shapes, the scheme, and the layers that the adapter changes
KINDS = {
    "fp8": ("3b", "FP8_DYNAMIC", "_proj"),
    "int4": ("3b", "W4A16", "_proj"),
    "nvfp4": ("3b", "NVFP4A16", "_proj"),
    "moe-fp8": ("moe", "FP8_BLOCK", "self_attn"),
}


def main(folder, kind):
    torch.manual_seed(0)
    size, preset, adapted = KINDS[kind]
    (config, shapes), scheme = models.describe(size), scheme_of(preset)
    projections = {name: shape for name, shape in shapes.items() if "_proj" in name}
    by_shape = {s: compressed_parts((torch.randn(s) * 0.02).bfloat16(), scheme) for s in set(projections.values())}
    tensors = models.stored_tensors({name: shape for name, shape in shapes.items() if name not in projections}, False)
    for name, shape in projections.items():
        for part, value in by_shape[shape].items():
            tensors[name.removesuffix("weight") + part] = code_of(value.dtype), tuple(value.shape), models.raw(value)
    models.ITEM_BYTES |= {code: bits // 8 for code, (_, bits) in DTYPES.items()}
    aligned = dict(sorted(tensors.items(), key=lambda item: -models.ITEM_BYTES[item[1][0]]))
    settings = compression_config([scheme], ["lm_head", "re:.*gate$"])
    models.write_base(folder / "base", config | {"quantization_config": settings}, aligned)
    targets = {name: shape for name, shape in shapes.items() if adapted in name}
    models.write_adapter(folder / "lora", config | {"num_experts": 0}, targets)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
