"""Teach SmolLM2 a word's first letter. It writes run/checkpoint-N, train.jsonl and held_out.jsonl."""

import json
import random
import re
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT, STEPS, BATCH = 400, 12, 16

tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
words = sorted(token[1:] for token in tokenizer.get_vocab() if re.fullmatch("Ġ[a-z]{5,}", token))
random.Random(0).shuffle(words)
examples = [{"prompt": f"Word: {word}\nInitial:", "completion": f" {word[0].upper()}"} for word in words]
parts = {"held_out": examples[:HELD_OUT], "train": examples[HELD_OUT : HELD_OUT + STEPS * BATCH]}
for name, part in parts.items():
    Path(f"{name}.jsonl").write_text("".join(json.dumps(example) + "\n" for example in part))


def tokenized(example):
    prompt, completion = (tokenizer(example[key])["input_ids"] for key in ("prompt", "completion"))
    return {"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion}


transformers.set_seed(0)
model = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
arguments = transformers.TrainingArguments(
    "run", max_steps=STEPS, save_steps=4, per_device_train_batch_size=BATCH, learning_rate=1e-3, report_to=[]
)
data = [tokenized(example) for example in parts["train"]]
transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer).train()
