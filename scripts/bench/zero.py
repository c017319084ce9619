"""Time --model on DeepSpeed's shards beside DeepSpeed's own converter, which must be importable.

    DS_ACCELERATOR=cpu python scripts/bench/zero.py [--folder DIR] [--repeats N] [--stages 2 3]

Two CPU processes train a 270M model for one step, which is 1.1 GB in fp32, and 3.3 GB with Adam's state. A later
checkpoint finds the model's layout in the cache.
The timing process imports no torch: a child's peak memory starts from its parent's.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from suites import OURS, Bench

SIZES = dict(vocab_size=32000, hidden_size=1024, intermediate_size=2816, num_hidden_layers=16, num_attention_heads=16)
MOST_MEMORY = 500  # MB


def train(checkpoint, stage):
    import deepspeed
    import torch
    import transformers as tf

    deepspeed.init_distributed("gloo")
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**SIZES, architectures=["LlamaForCausalLM"]))
    zero = {"stage": stage, "reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
    tokens = torch.arange(4)[None]
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    engine.step()
    engine.save_checkpoint(checkpoint)
    if torch.distributed.get_rank() == 0:
        model.config.save_pretrained(checkpoint)


def compare(ours, theirs):
    from safetensors import safe_open

    def readers(folder):
        files = [safe_open(path, "pt") for path in folder.glob("*.safetensors")]
        return {name: file for file in files for name in file.keys()}  # noqa: SIM118 (it is no dict)

    first, second = readers(ours), readers(theirs)
    if first.keys() != second.keys() or not all(first[n].get_tensor(n).equal(second[n].get_tensor(n)) for n in first):
        sys.exit("the two outputs differ")


def warm(checkpoint):
    for path in checkpoint.rglob("*.pt"):
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 24):
                pass


def measure(bench, stage):
    """Whether the targets hold."""
    checkpoint, kept = bench.folder / f"zero-{stage}", bench.folder / "kept"
    if not (checkpoint / "config.json").exists():
        launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
        subprocess.run([*launcher, __file__, "train", checkpoint, str(stage)], check=True, stdout=sys.stderr)
    commands = {
        "materialize": [*OURS, "--model", checkpoint, "--output", bench.output],
        "materialize, a later checkpoint": [*OURS, "--model", checkpoint, "--output", bench.output],
        "zero_to_fp32.py": [sys.executable, checkpoint / "zero_to_fp32.py", checkpoint, bench.output],
    }
    commands["zero_to_fp32.py"].append("--safe_serialization")
    samples = {name: [] for name in commands}
    for _ in range(bench.repeats):
        for name, command in commands.items():
            shutil.rmtree(bench.folder / "cache" / ("digests-v1" if "later" in name else ""), ignore_errors=True)
            warm(checkpoint)
            samples[name].append(bench.time(command))
            if name == "materialize":
                shutil.rmtree(kept, ignore_errors=True)
                bench.output.rename(kept)
    subprocess.run([sys.executable, __file__, "compare", kept, bench.output], check=True)
    seconds = {name: median(one.seconds for one in found) for name, found in samples.items()}
    memory = {name: max(one.rss for one in found) for name, found in samples.items()}
    for name, found in samples.items():
        cpu = median(one.cpu for one in found)
        print(f"| ZeRO-{stage} | {name} | {seconds[name]:.1f} | {cpu:.1f} | {memory[name]:.0f} MB |", flush=True)
    return seconds["materialize"] <= seconds["zero_to_fp32.py"] and memory["materialize"] < MOST_MEMORY


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keeps the checkpoints for the next run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--stages", type=int, nargs="+", default=[2, 3])
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(flags.folder or Path(scratch), flags.repeats)
        print("| Shards | Tool | Seconds | CPU seconds | Peak RSS |\n|---|---|---|---|---|")
        if missed := [stage for stage in flags.stages if not measure(bench, stage)]:
            sys.exit(f"MISSED for stages {missed}: no slower than the converter, in under {MOST_MEMORY} MB")


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        train(Path(sys.argv[2]), int(sys.argv[3]))
    elif sys.argv[1:2] == ["compare"]:
        compare(*map(Path, sys.argv[2:]))
    else:
        main()
