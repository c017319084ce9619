"""Train SmolLM2-135M, merge it with each way of rounding, and print what survives.

python rounding.py [floats] [fp8]   one table, or both
"""

import itertools
import logging
import random
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model

from peft_materialize import materialize, verify

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.quantizers import compress
from support.smol import smol_folder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATES, STEPS, BATCH = (1e-7, 1e-6, 1e-5, 2e-4), 30, 4
WAYS = {
    "bf16 nearest": {},
    "fp16 nearest": {"dtype": "float16"},
    "bf16 stochastic": {"rounding": "stochastic"},
}
FP8_BASES = {"bf16": None, "FP8 by channel": "FP8_DYNAMIC", "block FP8": "FP8_BLOCK"}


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


class Experiment:
    def __init__(self, folder):
        self.folder, self.texts = folder, sentences()
        self.tokenizer, self.held_out = transformers.AutoTokenizer.from_pretrained(MODEL), self.texts[-16:]
        (folder / "held-out.txt").write_text("\n".join(self.held_out))

    def loss(self, model, batch):
        inputs = self.tokenizer(batch, padding=True, return_tensors="pt")
        return model(**inputs, labels=inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)).loss

    @torch.no_grad()
    def held_out_loss(self, model):
        return float(self.loss(model, self.held_out))

    def train(self, base, rate):
        """Saves the adapter, and returns the live model."""
        torch.manual_seed(0)
        model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=rate)
        for step in range(STEPS):
            self.loss(model, self.texts[step * BATCH : (step + 1) * BATCH]).backward()
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(self.folder / "adapter")
        return model

    def merge(self, base, **options):
        """Returns the result, and its cells of the table."""
        result = materialize(base, self.folder / "adapter", self.folder / "merged", overwrite=True, **options)
        cells = {"`delta_kept`": f"{result.manifest['delta_kept']:.1%}"}
        for text, prompts in (("held-out", self.folder / "held-out.txt"), ("unrelated", None)):
            ratio = verify(result.path, logits=True, prompts=prompts, tolerance=1e9).logits["kl_ratio"]
            cells[f"KL ratio, {text} text"] = f"{ratio:.2g}"
        return result, cells


def floats_table(experiment):
    before, table = experiment.held_out_loss(load(MODEL)), {"`delta_kept`": {}, "held-out loss gain kept": {}}
    for rate in RATES:
        gain = before - experiment.held_out_loss(experiment.train(load(MODEL), rate))
        for way, options in WAYS.items():
            result, cells = experiment.merge(MODEL, **options)
            cells["held-out loss gain kept"] = f"{(before - experiment.held_out_loss(load(result.path))) / gain:.0%}"
            for measure, cell in cells.items():
                table.setdefault(measure, {}).setdefault(way, []).append(cell)
    print("| Measure | Rounding | " + " | ".join(f"lr {rate:.0e}".replace("e-0", "e-") for rate in RATES) + " |")
    print("|---" * (2 + len(RATES)) + "|")
    for measure, by_way in table.items():
        for way, cells in by_way.items():
            print(f"| {measure} | {way} | {' | '.join(cells)} |")


def fp8_table(experiment):
    """Each adapter is trained on its own base, as compressed-tensors decodes that."""
    print("\n| Base | Rounding to FP8 | `delta_kept` | KL ratio, held-out text | KL ratio, unrelated text |")
    print("|---" * 5 + "|")
    for label, scheme in FP8_BASES.items():
        base, model = shutil.copytree(smol_folder(), experiment.folder / label), load(MODEL)
        model.load_state_dict(compress(base, scheme) if scheme else {}, strict=False)
        experiment.train(model, RATES[-1])
        for rounding in ("nearest", "stochastic"):
            _, cells = experiment.merge(base, quantize="fp8", rounding=rounding)
            print(f"| {label} | {rounding} | {' | '.join(cells.values())} |", flush=True)


if __name__ == "__main__":
    logging.getLogger("peft_materialize").setLevel(logging.ERROR)
    transformers.logging.disable_progress_bar()
    tables = {"floats": floats_table, "fp8": fp8_table}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or tables:
            tables[name](Experiment(Path(scratch)))
