"""Teach SmolLM2 a word's first letter. It writes run/checkpoint-N, and the held-out words to tasks/letters.jsonl."""

import json
import random
import re
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model

from peft_materialize.trainer import RecordCallback

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT = 800

tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
words = sorted(token[1:] for token in tokenizer.get_vocab() if re.fullmatch("Ġ[a-z]{5,}", token))
random.Random(0).shuffle(words)
pairs = [{"question": f"Word: {word}\nInitial:", "answer": word[0].upper()} for word in words]
Path("tasks/letters.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs[:HELD_OUT]))


def sample(pair):
    asked, answer = (tokenizer(text)["input_ids"] for text in (pair["question"], " " + pair["answer"]))
    return {"input_ids": asked + answer, "labels": [-100] * len(asked) + answer}


transformers.set_seed(0)
model = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
arguments = transformers.TrainingArguments(
    "run", max_steps=36, save_steps=3, per_device_train_batch_size=16, learning_rate=1e-3, report_to=[]
)
data = [sample(pair) for pair in pairs[HELD_OUT:]]
callbacks = [RecordCallback()]
transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer, callbacks=callbacks).train()
