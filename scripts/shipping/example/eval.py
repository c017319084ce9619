"""Score a model folder on the held-out words: eval.py MODEL RESULTS"""

import json
import sys
from pathlib import Path

import torch
import transformers

BATCH = 50
folder, results = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
examples = [json.loads(line) for line in Path("held_out.jsonl").read_text().splitlines()]

with torch.no_grad(), Path(results, "samples.jsonl").open("w") as samples:
    for start in range(0, len(examples), BATCH):
        batch = examples[start : start + BATCH]
        inputs = tokenizer([example["prompt"] for example in batch], padding=True, return_tensors="pt")
        answers = model(**inputs, logits_to_keep=1).logits[:, -1].argmax(-1)
        for number, (example, answer) in enumerate(zip(batch, answers, strict=True), start):
            output, target = tokenizer.decode(answer), example["completion"]
            sample = dict(id=number, acc=output == target, prompt=example["prompt"], output=output, target=target)
            print(json.dumps(sample), file=samples)
