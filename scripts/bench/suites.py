"""Time whole processes side by side, until their data is on disk, and print the tables of docs/performance.md.

This file imports no torch: a child's peak memory starts from its parent's.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import median

HERE = Path(__file__).parent
OURS = [sys.executable, "-m", "peft_materialize"]

WITHOUT_LLVMLITE = "import sys; sys.modules['llvmlite'] = None; from peft_materialize.cli.main import run; run()"
DIRECT, CACHED = "hashed copy, past the page cache", "hashed copy"


def peer(name, *words):
    return [sys.executable, HERE / "peers" / f"{name}.py", *words]


@dataclass
class Sample:
    seconds: float
    cpu: float
    rss: float  # MB


class Bench:
    def __init__(self, folder, repeats, writer="models.py"):
        self.writer = HERE / writer
        self.folder, self.repeats, self.output = folder, repeats, folder / "output"
        self.env = os.environ | {
            "MATERIALIZE_CACHE": str(folder / "cache"),
            "HF_HUB_OFFLINE": "1",
            "USE_HUB_KERNELS": "0",
        }

    def model(self, kind):
        if not (self.folder / kind).exists():
            subprocess.run([sys.executable, self.writer, self.folder / kind, kind], env=self.env, check=True)
            os.sync()
            time.sleep(2)  # the digest of a file that has just changed is not remembered
        return self.folder / kind

    def flags(self, kind, adapter="lora"):
        return ["--base", self.model(kind) / "base", "--adapter", self.model(kind) / adapter, "--output", self.output]

    def time(self, command, keep_output=False):
        if not keep_output:
            shutil.rmtree(self.output, ignore_errors=True)
        os.sync()
        for folder in [word for word in command if isinstance(word, Path) and word != self.output and not keep_output]:
            for file in folder.glob("*.safetensors"):  # every tool starts with its inputs in the page cache
                with file.open("rb", buffering=0) as source, Path(os.devnull).open("wb") as sink:
                    while os.sendfile(sink.fileno(), source.fileno(), None, 1 << 30):
                        pass
        with tempfile.TemporaryFile() as log:
            began = time.monotonic()
            process = subprocess.Popen(command, env=self.env, stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            os.sync()
            seconds = time.monotonic() - began
            if status:
                log.seek(0)
                sys.exit(f"{command} failed:\n{log.read().decode()[-3000:]}")
        return Sample(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)

    def compare(self, title, commands, reference):
        """Each round runs every command once. A ratio is the median of the rounds' own ratios."""
        rounds = [
            {name: self.time(c() if callable(c) else c) for name, c in commands.items()} for _ in range(self.repeats)
        ]
        print(f"\n| {title} | Seconds (range) | ÷ {reference} | CPU seconds | Peak RSS |\n|---|---|---|---|---|")
        for name in commands:
            times = [one[name].seconds for one in rounds]
            ratio = median(one[name].seconds / one[reference].seconds for one in rounds)
            cpu, rss = median(one[name].cpu for one in rounds), max(one[name].rss for one in rounds)
            spread = f"{median(times):.1f} ({min(times):.1f}–{max(times):.1f})"
            print(f"| {name} | {spread} | {ratio:.2f} | {cpu:.1f} | {rss:,.0f} MB |", flush=True)
        return rounds

    def see(self, kind):
        """Let materialize remember the base's digests and layout."""
        self.time([*OURS, *self.flags(kind)])

    def unseen(self, flags):
        shutil.rmtree(self.folder / "cache", ignore_errors=True)
        return [*OURS, *flags]


def main_suite(bench):
    flags, cores = bench.flags("3b"), len(os.sched_getaffinity(0))

    def with_its_tokens_remembered():
        """As for each checkpoint of a run but the first, which loads the tokenizer to check it."""
        bench.time([*OURS, *bench.flags("3b", "recorded"), "--dry-run"])
        return [*OURS, *bench.flags("3b", "recorded")]

    def with_its_layout_remembered():
        """--quantize asks transformers about the output's config, the first time."""
        bench.time([*OURS, *flags, "--quantize", "fp8", "--dry-run"])
        return [*OURS, *flags, "--quantize", "fp8"]

    commands = {
        "first merge, into the cache": lambda: bench.unseen(flags[:-2]),
        "first merge": lambda: bench.unseen(flags),
        "later merge": [*OURS, *flags],
        "later merge, with a record": with_its_tokens_remembered,
        "later merge, faint change": [*OURS, *flags, "--scale", "0.0005"],
        "later merge, to FP8": with_its_layout_remembered,
        "later merge, torch kernel": [sys.executable, "-c", WITHOUT_LLVMLITE, *flags],
        DIRECT: peer("copy_floor", "--direct", *flags),
        CACHED: peer("copy_floor", *flags),
    }
    rounds = bench.compare("3B, LoRA r16", commands, DIRECT)
    print()
    for name in list(commands)[:3]:
        limits = [max(min(one[DIRECT].seconds, one[CACHED].seconds), one[name].cpu / cores) for one in rounds]
        of_limit = median(one[name].seconds / limit for one, limit in zip(rounds, limits, strict=True))
        of_cpu = median(one[name].cpu / one[DIRECT].cpu for one in rounds)
        print(f"A {name} takes {of_limit:.2f} times its limit, and {of_cpu:.2f} times the direct copy's CPU.")
    bench.see("3b")
    hits = [bench.time([*OURS, *flags], keep_output=True).seconds for _ in range(9)]
    print(f"A hit takes {median(hits):.2f} s.")


def threads_suite(bench):
    """What more cores cannot speed up: the time that holds the GIL, and the shard that takes longest."""
    flags, samples, rate = bench.flags("3b"), bench.folder / "samples.txt", 250
    spy = [Path(sys.prefix, "peers", "bin", "py-spy"), "record", "--gil", "--nonblocking", "--format=raw"]
    bench.see("3b")
    rounds = []
    for _ in range(bench.repeats):
        # With one worker, a thread that holds the GIL is not kept waiting for a core.
        bench.time([*spy, f"--rate={rate}", f"--output={samples}", "--", *OURS, *flags, "--workers=1"])
        gil = sum(int(line.rpartition(" ")[2]) for line in samples.read_text().splitlines()) / rate
        cpu = bench.time(peer("timed_shards", str(samples), *flags)).cpu
        rounds.append((cpu, gil, float(samples.read_text())))
    cpu, gil, shard = map(median, zip(*rounds, strict=True))
    print(f"\nOf {cpu:.1f} CPU s, {gil:.2f} hold the GIL ({gil / cpu:.1%}), and the longest shard takes {shard:.2f}.")
    for cores in (16, 64):
        print(f"On {cores} cores, at most {cpu / (gil + max(shard, (cpu - gil) / cores)):.0f} times one core's speed.")


def peers_suite(bench):
    flags = bench.flags("3b")
    bench.see("3b")
    commands = {
        "materialize": [*OURS, *flags],
        "PEFT script": peer("peft_merge", *flags),
        "axolotl": peer("library_merge", "axolotl", *flags),
        "tinker-cookbook": peer("library_merge", "tinker_cookbook", *flags),
    }
    bench.compare("3B, LoRA r16", commands, "materialize")


def variants_suite(bench):
    bench.see("3b")
    bench.compare("3B", {name: [*OURS, *bench.flags("3b", name)] for name in ("lora", "dora", "rank256")}, "lora")


def verify_suite(bench):
    bench.see("3b")
    bench.compare("3B, --verify", {"materialize": [*OURS, *bench.flags("3b"), "--verify"]}, "materialize")


def run_suite(bench):
    """A run's second checkpoint into the cache, and a merge together with the load that follows it."""
    flags, cache = bench.flags("3b"), bench.folder / "cache"
    bench.see("3b")

    def in_cache():
        return sum({path.stat().st_ino: path.stat().st_size for path in cache.rglob("*") if path.is_file()}.values())

    def second_checkpoint():
        bench.time([*OURS, "cache", "prune", "--max-size", "0"])
        bench.time([*OURS, *bench.flags("3b", "qv-1")[:-2]])
        sizes.append(in_cache())
        return [*OURS, *bench.flags("3b", "qv-2")[:-2]]

    def in_empty_cache(command):
        bench.time([*OURS, "cache", "prune", "--max-size", "0"])
        return command

    sizes, load = [], peer("load", "{model}")
    merge_then_load = ["bash", "-c", '"$0" "$1" "$("${@:2}")"', *load[:2], *OURS, *flags[:-2]]
    commands = {
        "all-linear, and then a load": lambda: in_empty_cache(merge_then_load),
        "the same under `run`": lambda: in_empty_cache([*OURS, "run", *flags[:-2], "--", *load]),
        "hashed copy": peer("copy_floor", *flags),
        "hashed copy, past the page cache": peer("copy_floor", "--direct", *flags),
        "a second q,v LoRA": second_checkpoint,
    }
    bench.compare("3B, in a run", commands, "hashed copy, past the page cache")
    print(f"\nThe second checkpoint adds {in_cache() / sizes[-1] - 1:.1%} to the cache.")
    bench.time([*OURS, "cache", "prune", "--max-size", "0"])


def methods_suite(bench):
    kinds = ("1 layer", "4 layers")
    for method in ("LoHa", "OFT", "IA3"):
        bench.compare(method, {kind: [*OURS, *bench.flags(kind, method)] for kind in kinds}, kinds[0])


def pissa_suite(bench):
    flags = bench.flags("1 layer", "PiSSA")
    commands = {"a run's first checkpoint": lambda: bench.unseen(flags), "a later one": [*OURS, *flags]}
    bench.compare("PiSSA, 1 layer", commands, "a later one")


def many_suite(bench):
    bench.see("many")
    bench.compare("Many tensors", {"47,000 tensors": [*OURS, *bench.flags("many")]}, "47,000 tensors")
    for count in (250, 1000):
        keys = [f"{index:064x}"[::-1] for index in range(count)]
        for key in keys:
            (entry := bench.folder / "cache" / "merges-v1" / key).mkdir(parents=True)
            (entry / "config.json").write_text("{}")
            manifest = {
                "schema": "merged_peft_eval_cache_v1",
                "key": key,
                "files": {"config.json": {"sha256": "", "size": 2}},
            }
            (entry / "merge_manifest.json").write_text(json.dumps(manifest))
        removing, pruning = (
            bench.time([*OURS, "cache", *words]) for words in (["remove", *keys[:20]], ["prune", "--max-size", "0"])
        )
        print(f"Of {count} entries, removing 20 takes {removing.cpu:.2f} CPU seconds, and the rest {pruning.cpu:.2f}.")


def hard_suite(bench):
    cases = {"MoE": ("moe", "lora"), "nf4": ("nf4", "lora")}
    for title, (kind, adapter) in cases.items():
        bench.see(kind)
        flags = bench.flags(kind, adapter)
        bench.compare(title, {"materialize": [*OURS, *flags], "PEFT script": peer("peft_merge", *flags)}, "PEFT script")
        shutil.rmtree(bench.model(kind))


def scale_suite(bench):
    kinds = ("1.6gb", "16gb")
    for kind in kinds:
        bench.see(kind)
    bench.compare("Ten times the size", {kind: [*OURS, *bench.flags(kind)] for kind in kinds}, "1.6gb")
    shutil.rmtree(bench.model("16gb"))


def blend_suite(bench):
    bench.see("1.6gb")
    folders = [bench.model("1.6gb") / "base", bench.output.rename(bench.folder / "tuned"), bench.output]
    time.sleep(2)
    bench.time([*OURS, "blend", *folders])
    commands = {f"materialize blend, {m}": [*OURS, "blend", *folders, "--method", m] for m in ("lerp", "slerp")}
    bench.compare("Blend of two 1.6 GB models", commands | {"load both": peer("plain_blend", *folders)}, "load both")
    shutil.rmtree(folders[1])


def sweep_suite(bench):
    """The evaluation sleeps, as one that runs on a GPU leaves the CPU alone."""
    bench.see("1.6gb")
    merge = median(bench.time([*OURS, *bench.flags("1.6gb")]).seconds for _ in range(3))
    run, seconds = bench.folder / "run", round(2 * merge)
    for step in range(1, 9):
        checkpoint = shutil.copytree(bench.model("1.6gb") / "lora", run / f"checkpoint-{step}")
        (checkpoint / "chat_template.jinja").write_text(str(step))  # so that each has its own key
    places = ["--base", bench.model("1.6gb") / "base", "--checkpoints", run, "--results", bench.output]
    total = bench.time([*OURS, "sweep", *places, "--", "sleep", str(seconds)]).seconds
    ratio = total / (8 * seconds + merge)
    print(f"\n8 evaluations of {seconds} s: {total:.1f} s, which is {ratio:.3f} of them plus a {merge:.1f} s merge.")
    shutil.rmtree(run)


def device_suite(bench):
    bench.see("3b")
    commands = {device: [*OURS, *bench.flags("3b", "rank256"), "--device", device] for device in ("cpu", "cuda")}
    bench.compare("3B, rank 256", commands, "cpu")


SUITES = {
    "main": main_suite, "threads": threads_suite, "peers": peers_suite, "variants": variants_suite,
    "verify": verify_suite, "pissa": pissa_suite, "run": run_suite, "methods": methods_suite, "many": many_suite,
    "hard": hard_suite, "scale": scale_suite, "blend": blend_suite, "sweep": sweep_suite, "cuda": device_suite,
}  # fmt: skip

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__.partition("\n")[0])
    parser.add_argument("suites", nargs="*", metavar="|".join(SUITES), default=["main"])
    parser.add_argument("--folder", type=Path, help="on the disk to measure; up to 45 GB are written (default: TMPDIR)")
    parser.add_argument("--keep", type=Path, help="in place of --folder: one that keeps the models for the next run")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - SUITES.keys():
        parser.error(f"no suite is called {unknown.pop()}")
    with (
        nullcontext(arguments.keep) if arguments.keep else tempfile.TemporaryDirectory(dir=arguments.folder) as scratch
    ):
        for suite in arguments.suites:
            SUITES[suite](Bench(Path(scratch).resolve(), arguments.repeats))
