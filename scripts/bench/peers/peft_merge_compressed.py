"""What users of a compressed-tensors base run today: load it as floats, merge_and_unload, save_pretrained."""

import argparse

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig

parser = argparse.ArgumentParser()
for flag in ("--base", "--adapter", "--output"):
    parser.add_argument(flag, required=True)
args = parser.parse_args()

settings = CompressedTensorsConfig(dequantize=True)
model = AutoModelForCausalLM.from_pretrained(
    args.base, dtype=torch.bfloat16, device_map="cpu", quantization_config=settings
)
PeftModel.from_pretrained(model, args.adapter).merge_and_unload().save_pretrained(args.output, max_shard_size="5GB")
AutoTokenizer.from_pretrained(args.base).save_pretrained(args.output)
