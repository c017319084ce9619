"""Train SmolLM2-135M, merge it with each way of rounding, and print what survives.

python rounding.py [floats] [grpo] [fp8] [fp8-noise]   some tables, or all
"""

import itertools
import logging
import random
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import numpy
import torch
import transformers
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer

from peft_materialize import materialize, verify
from peft_materialize.common.findings import Refused
from peft_materialize.merge.checks.prompts import PROMPTS
from peft_materialize.merge.compute.kernels.gains import Trial, solve_gains

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.cases import weights
from support.quantizers import compress
from support.smol import smol_folder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATES, DPO_RATE, STEPS, BATCH = (1e-7, 1e-6, 1e-5, 2e-4), 5e-6, 30, 4
GRPO_RATE, GRPO_WARMUP, GRPO_STEPS = 1e-6, 10, 6
ROUNDINGS = ("auto", "nearest", "stochastic")
LORA = dict(r=16, lora_alpha=32, target_modules="all-linear")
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


def plainly(text):
    """The answer that DPO rejects."""
    return text.replace(", arr, and none be the wiser.", ", and then went home.")


class Experiment:
    def __init__(self, folder):
        self.folder, self.texts = folder, sentences()
        self.tokenizer, self.held_out = transformers.AutoTokenizer.from_pretrained(MODEL), self.texts[-16:]

    def loss(self, model, batch):
        inputs = self.tokenizer(batch, padding=True, return_tensors="pt")
        return model(**inputs, labels=inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)).loss

    @torch.no_grad()
    def look_at(self, model):
        """What SFT and DPO each raise on held-out text, and the log-probabilities on both kinds of text."""
        chosen, rejected = (
            float(self.loss(model, texts)) for texts in (self.held_out, list(map(plainly, self.held_out)))
        )
        seen = {"SFT": -chosen, "DPO": rejected - chosen}
        for kind, texts in (("held-out", self.held_out), ("unrelated", list(PROMPTS))):
            inputs = self.tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
            seen[kind] = model(**inputs).logits[inputs.attention_mask == 1].double().log_softmax(-1)
        return seen

    def train(self, base, rate):
        """Saves the adapter, and returns the live model."""
        torch.manual_seed(0)
        model = get_peft_model(base, LoraConfig(**LORA))
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=rate)
        for step in range(STEPS):
            self.loss(model, self.texts[step * BATCH : (step + 1) * BATCH]).backward()
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(self.folder / "adapter")
        return model

    def train_with_dpo(self, base, rate):
        import trl
        from datasets import Dataset

        prompt = "Ship's log:"
        pairs = [
            dict(prompt=prompt, chosen=text.removeprefix(prompt), rejected=plainly(text).removeprefix(prompt))
            for text in self.texts[:-16]
        ]
        arguments = trl.DPOConfig(
            self.folder / "dpo", learning_rate=rate, max_steps=STEPS, per_device_train_batch_size=2, use_cpu=True,
            bf16=False, gradient_checkpointing=False, save_strategy="no", logging_strategy="no", report_to=[],
        )  # fmt: skip
        torch.manual_seed(0)
        data, config = Dataset.from_list(pairs), LoraConfig(**LORA)
        trainer = trl.DPOTrainer(base, args=arguments, train_dataset=data, peft_config=config)
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.train()
        trainer.model.save_pretrained(self.folder / "adapter")
        return trainer.model.eval()

    def train_with_grpo(self, base):
        """Rewards short words, and returns the checkpoint of each of the first steps."""
        import trl
        from datasets import Dataset

        def spaces(completions, **_):
            return [text.count(" ") / max(1, len(text)) for text in completions]

        arguments = trl.GRPOConfig(
            self.folder / "grpo", learning_rate=GRPO_RATE, warmup_steps=GRPO_WARMUP, max_steps=GRPO_STEPS, save_steps=1,
            per_device_train_batch_size=4, num_generations=4, max_completion_length=16, save_only_model=True,
            use_cpu=True, bf16=False, gradient_checkpointing=False, logging_strategy="no", report_to=[],
        )  # fmt: skip
        torch.manual_seed(0)
        prompts = Dataset.from_list([dict(prompt=text.partition(",")[0]) for text in self.texts[:-16]])
        trainer = trl.GRPOTrainer(base, spaces, args=arguments, train_dataset=prompts, peft_config=LoraConfig(**LORA))
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.train()
        return [self.folder / "grpo" / f"checkpoint-{step}" for step in range(1, GRPO_STEPS + 1)]

    def merge(self, base, before, trained, **options):
        """The cells of one merge. `before` and `trained` are what `look_at` gave for the base and the live model."""
        adapter, output = self.folder / "adapter", self.folder / "merged"
        result = materialize(base, adapter, output, overwrite=True, **options)
        merged = self.look_at(load(output))
        cells = {"`delta_kept`": f"{result.manifest['delta_kept']:.1%}"}
        for kind in ("SFT", "DPO"):
            cells[kind] = f"{(merged[kind] - before[kind]) / (trained[kind] - before[kind]):.0%}"
        for kind in ("held-out", "unrelated"):
            cells[f"KL ratio, {kind} text"] = f"{kl(trained[kind], merged[kind]) / kl(trained[kind], before[kind]):.2g}"
        return cells


def kl(first, second):
    return float((first.exp() * (first - second)).sum())


def floats_table(experiment):
    runs = [("SFT", rate, experiment.train) for rate in RATES] + [("DPO", DPO_RATE, experiment.train_with_dpo)]
    before, table = experiment.look_at(load(MODEL)), {"gain kept": {}}
    for kind, rate, train in runs:
        trained = experiment.look_at(train(load(MODEL), rate))
        for rounding in ROUNDINGS:
            cells = experiment.merge(MODEL, before, trained, rounding=rounding)
            gains = {name: cells.pop(name) for name in ("SFT", "DPO")}
            for measure, cell in ({"gain kept": gains[kind]} | cells).items():
                table.setdefault(measure, {}).setdefault(rounding, []).append(cell)
    titles = [f"{kind}, lr {rate:.0e}".replace("e-0", "e-") for kind, rate, _ in runs]
    print(f"| Measure | Rounding | {' | '.join(titles)} |")
    print("|---" * (2 + len(runs)) + "|")
    for measure, by_rounding in table.items():
        for rounding, cells in by_rounding.items():
            print(f"| {measure} | {rounding} | {' | '.join(cells)} |")


def grpo_table(experiment):
    """`delta_kept` for the first steps of an RL run, or the finding that refuses the merge."""
    print(f"\n| Step | Median ‖Δ‖ / ‖W‖ | {' | '.join(ROUNDINGS)} |")
    print("|---" * (2 + len(ROUNDINGS)) + "|")
    for step, checkpoint in enumerate(experiment.train_with_grpo(load(MODEL)), 1):
        places = MODEL, checkpoint, experiment.folder / "merged"
        cells = []
        for rounding in ROUNDINGS:
            try:
                manifest = materialize(*places, overwrite=True, rounding=rounding).manifest
                cells.append(f"{manifest['delta_kept']:.1%}")
            except Refused as refusal:
                cells.append(f"`{refusal.findings[-1].code}`")
        exact = materialize(*places, overwrite=True, dtype="float32", accept="changes-nothing").manifest
        size = statistics.median(tensor["relative_change"] for tensor in exact["tensors"].values())
        print(f"| {step} | {size:.1e} | {' | '.join(cells)} |", flush=True)


def fp8_noise_table(experiment):
    """How far an FP8 output of a bf16 base is from the trained model, as its noise outgrows the change."""
    print("\n| Training | `rounding_noise` | KL ratio, held-out text | KL ratio, unrelated text | Finding |")
    print("|---" * 5 + "|")
    before = experiment.look_at(load(MODEL))
    for rate in (2e-4, 5e-5, 2e-5, 1e-5, 1e-6):
        trained = experiment.look_at(experiment.train(load(MODEL), rate))
        places = MODEL, experiment.folder / "adapter", experiment.folder / "merged"
        result = materialize(*places, overwrite=True, quantize="fp8")
        stored = weights(result.path)
        model = load(MODEL)
        scaled = [name for name in stored if f"{name}_scale" in stored]
        model.load_state_dict({name: stored[name].float() * stored[f"{name}_scale"] for name in scaled}, strict=False)
        merged = experiment.look_at(model)
        cells = [f"{result.manifest['rounding_noise']:,.0f}"]
        for kind in ("held-out", "unrelated"):
            cells.append(f"{kl(trained[kind], merged[kind]) / kl(trained[kind], before[kind]):.2g}")
        cells.append(", ".join(f"`{finding.code}`" for finding in result.findings))
        print(f"| lr {rate:.0e} | {' | '.join(cells)} |".replace("e-0", "e-"), flush=True)


def fp8_with_gains(weight, change):
    """For a base in FP8 by channel, whose own values stay exact. The merge does not take this way."""
    scales = 2 * weight.abs().amax(1, keepdim=True) / 448

    def rounded(gains):
        exact = (weight + torch.from_numpy(gains) * change) / scales
        return exact.clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales

    def try_gains(gains):
        pairs = [(rounded(gains) - weight, change), (change, change), (weight, weight)]
        return Trial(*((first * second).sum(0, keepdim=True).double().numpy() for first, second in pairs))

    ones = numpy.ones((1, weight.shape[1]), numpy.float32)
    nearest = try_gains(ones).measure()
    solution = solve_gains(try_gains, ones.shape, nearest.kept / nearest.delta)
    return rounded(solution.gains if solution and solution.gains is not None else ones)


@torch.no_grad()
def gains_row(experiment, live):
    trained = experiment.look_at(live)
    layers = [module for module in live.modules() if isinstance(module, LoraLayer)]
    with live.disable_adapter():
        before, kept, whole = experiment.look_at(live), 0, 0
        for layer in layers:
            weight, change = layer.get_base_layer().weight, layer.get_delta_weight("default")
            written = fp8_with_gains(weight, change)
            kept, whole = kept + float(((written - weight) * change).sum()), whole + float(change.square().sum())
            weight.copy_(written)
        merged = experiment.look_at(live)
    ratios = (kl(trained[kind], merged[kind]) / kl(trained[kind], before[kind]) for kind in ("held-out", "unrelated"))
    return [f"{kept / whole:.1%}", *(f"{ratio:.2g}" for ratio in ratios)]


def fp8_table(experiment):
    """Each adapter is trained on its own base, as compressed-tensors decodes that."""
    print("\n| Base | Rounding to FP8 | `delta_kept` | KL ratio, held-out text | KL ratio, unrelated text |")
    print("|---" * 5 + "|")
    (held_out := experiment.folder / "held-out.txt").write_text("\n".join(experiment.held_out))
    for label, scheme in FP8_BASES.items():
        base, model = shutil.copytree(smol_folder(), experiment.folder / label), load(MODEL)
        model.load_state_dict(compress(base, scheme) if scheme else {}, strict=False)
        live = experiment.train(model, RATES[-1])
        for rounding in ("nearest", "stochastic"):
            places = experiment.folder / "adapter", experiment.folder / "merged"
            result = materialize(base, *places, overwrite=True, quantize="fp8", rounding=rounding)
            cells = [f"{result.manifest['delta_kept']:.1%}"]
            for prompts in (held_out, None):
                cells.append(
                    f"{verify(result.path, logits=True, prompts=prompts, tolerance=1e9).logits['kl_ratio']:.2g}"
                )
            print(f"| {label} | {rounding} | {' | '.join(cells)} |", flush=True)
        if scheme == "FP8_DYNAMIC":
            print(f"| {label} | gains | {' | '.join(gains_row(experiment, live))} |", flush=True)


if __name__ == "__main__":
    logging.getLogger("peft_materialize").setLevel(logging.ERROR)
    transformers.logging.disable_progress_bar()
    tables = {"floats": floats_table, "grpo": grpo_table, "fp8": fp8_table, "fp8-noise": fp8_noise_table}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or tables:
            tables[name](Experiment(Path(scratch)))
