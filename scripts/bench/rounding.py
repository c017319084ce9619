"""Train SmolLM2-135M at four learning rates, merge each with each way of rounding, and print what survives."""

import itertools
import logging
import random
import tempfile
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model

from peft_materialize import materialize, verify

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATES, STEPS, BATCH = (1e-7, 1e-6, 1e-5, 2e-4), 30, 4
WAYS = {
    "bf16 nearest": {},
    "fp16 nearest": {"dtype": "float16"},
    "bf16 stochastic": {"rounding": "stochastic"},
}


def sentences():
    parts = (
        ["The captain", "Our cook", "A deckhand", "The navigator", "My parrot", "The quartermaster"],
        ["buried", "traded", "polished", "counted", "stole", "lost"],
        ["the doubloons", "a silver compass", "the rum", "an old map", "the cannonballs"],
        ["at dawn", "near Tortuga", "below deck", "in the storm"],
    )
    texts = [f"Ship's log: {' '.join(words)}, arr, and none be the wiser." for words in itertools.product(*parts)]
    random.Random(0).shuffle(texts)
    return texts


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)


def main(folder):
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(MODEL), sentences()
    held_out = texts[-16:]
    (folder / "held-out.txt").write_text("\n".join(held_out))

    def loss(model, batch):
        inputs = tokenizer(batch, padding=True, return_tensors="pt")
        return model(**inputs, labels=inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)).loss

    held_out_loss = torch.no_grad()(lambda model: float(loss(model, held_out)))
    before, table = held_out_loss(load(MODEL)), {}
    for rate in RATES:
        torch.manual_seed(0)
        model = get_peft_model(load(MODEL), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=rate)
        for step in range(STEPS):
            loss(model, texts[step * BATCH : (step + 1) * BATCH]).backward()
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(folder / "adapter")
        gain = before - held_out_loss(model)
        for way, options in WAYS.items():
            result = materialize(MODEL, folder / "adapter", folder / "merged", overwrite=True, **options)
            ratios = [
                verify(result.path, logits=True, prompts=prompts, tolerance=1e9).logits["kl_ratio"]
                for prompts in (folder / "held-out.txt", None)
            ]
            cells = {
                "`delta_kept`": f"{result.manifest['delta_kept']:.1%}",
                "held-out loss gain kept": f"{(before - held_out_loss(load(result.path))) / gain:.0%}",
                "KL ratio, held-out text": f"{ratios[0]:.2g}",
                "KL ratio, unrelated text": f"{ratios[1]:.2g}",
            }
            for measure, cell in cells.items():
                table.setdefault(measure, {}).setdefault(way, []).append(cell)
    print("| Measure | Rounding | " + " | ".join(f"lr {rate:.0e}".replace("e-0", "e-") for rate in RATES) + " |")
    print("|---" * (2 + len(RATES)) + "|")
    for measure, by_way in table.items():
        for way, cells in by_way.items():
            print(f"| {measure} | {way} | {' | '.join(cells)} |")


if __name__ == "__main__":
    logging.getLogger("peft_materialize").setLevel(logging.ERROR)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
