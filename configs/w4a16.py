"""Quantize a model to 4-bit weights (W4A16) with llm-compressor's GPTQ, calibrated on your own data.

    pip install llmcompressor
    materialize ship RESULTS --output DIR --config sweep.yaml \
        --convert 'python configs/w4a16.py {model} {output} --data train.jsonl'

Each line of the data has `messages`, or `text`, or a `prompt` and a `completion`. Use training data, and never the
items that you evaluate on. vLLM loads the result as it is.
"""

import argparse
import json
import random
import sys
from pathlib import Path

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

# The output head and the routers of a mixture of experts are small, and sensitive to rounding.
NOT_QUANTIZED = ["lm_head", r"re:.*\.(gate|router|shared_expert_gate)$"]


def token_ids(example, tokenizer):
    """Tokenize one example as it was in training. A chat template writes its own BOS token."""
    if "messages" in example:
        return tokenizer.apply_chat_template(example["messages"], return_dict=True)["input_ids"]
    if "text" in example:
        return tokenizer(example["text"])["input_ids"]
    if isinstance(example["prompt"], list):
        return token_ids({"messages": example["prompt"] + example["completion"]}, tokenizer)
    return tokenizer(example["prompt"] + example["completion"])["input_ids"]


def calibration_set(path, tokenizer, count, max_length):
    """Return a random sample of the file's examples, which is the same on every run."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = [(number, line) for number, line in enumerate(file, 1) if line.strip()]
    except (OSError, UnicodeError) as error:
        sys.exit(f"error: cannot read {path}: {error}")
    if not lines:
        sys.exit(f"error: {path} has no examples")
    rows = []
    for number, line in random.Random(0).sample(lines, min(count, len(lines))):
        try:
            ids = token_ids(json.loads(line), tokenizer)[:max_length]
        except (ValueError, KeyError, TypeError) as error:
            sys.exit(f"error: {path}, line {number}, needs messages, text, or prompt and completion: {error!r}")
        rows.append({"input_ids": ids, "attention_mask": [1] * len(ids)})
    return Dataset.from_list(rows)


def group_size_for(model):
    """Return the usual 128 weights for each scale, or fewer if a layer's width is no multiple of that."""
    widths = {module.in_features for module in model.modules() if isinstance(module, torch.nn.Linear)}
    for size in (128, 64, 32):
        if all(width % size == 0 for width in widths):
            return size
    sys.exit(f"error: the layers' widths {sorted(widths)} are not all multiples of 32, which W4A16 needs")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("output")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=Path, help="a JSON Lines file of training examples")
    source.add_argument("--uncalibrated", action="store_true", help="round each weight to the nearest value")
    parser.add_argument("--samples", type=int, default=512, help="how many examples to calibrate on")
    parser.add_argument("--max-length", type=int, default=2048, help="the most tokens of each")
    flags = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    data = calibration_set(flags.data, tokenizer, flags.samples, flags.max_length) if flags.data else None
    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype="auto")
    scheme = preset_name_to_scheme("W4A16", ["Linear"])
    scheme.weights.group_size = group_size_for(model)
    settings = {"config_groups": {"weights": scheme}, "ignore": NOT_QUANTIZED}
    if data:
        oneshot(
            model=model,
            processor=tokenizer,
            recipe=GPTQModifier(**settings),
            dataset=data,
            num_calibration_samples=len(data),
            max_seq_length=flags.max_length,
            shuffle_calibration_samples=False,
        )
    else:
        oneshot(model=model, processor=tokenizer, recipe=QuantizationModifier(**settings))
    model.save_pretrained(flags.output, save_compressed=True)
    tokenizer.save_pretrained(flags.output)


if __name__ == "__main__":
    main()
