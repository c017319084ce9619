"""What most users run today: load, merge_and_unload, save_pretrained."""

import argparse

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser()
for flag in ("--base", "--adapter", "--output"):
    parser.add_argument(flag, required=True)
args = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(args.base, dtype=torch.bfloat16, device_map="cpu")
if getattr(model, "is_quantized", False):
    model = model.dequantize()
PeftModel.from_pretrained(model, args.adapter).merge_and_unload().save_pretrained(args.output, max_shard_size="5GB")
AutoTokenizer.from_pretrained(args.base).save_pretrained(args.output)
