"""Merge into quantized bases of 3B parameters, and print the tables of docs/quantized.md.

This file imports no torch: a child's peak memory starts from its parent's.
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

from suites import OURS, Bench, peer


def weight_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def read_suite(bench, kind):
    flags = bench.flags(kind)
    bench.see(kind)
    commands = {"materialize": [*OURS, *flags], "PEFT script": peer("peft_merge_compressed", *flags)}
    if kind == "fp8":
        commands["materialize --quantize fp8"] = [*OURS, *flags, "--quantize", "fp8"]
    bench.compare(f"3B in {kind}, LoRA r16", commands, "materialize")


def keep_suite(bench, kind):
    sample = bench.time([*OURS, *bench.flags(kind), "--quantize", "keep"])
    before, after = weight_bytes(bench.model(kind) / "base"), weight_bytes(bench.output)
    print(
        f"\nkeep, attention LoRA on a MoE of {before / 1e9:.2f} GB in FP8: the output is {after / before:.3f} of that. "
        f"With the base unseen it takes {sample.seconds:.1f} s, {sample.cpu:.1f} CPU seconds and {sample.rss:.0f} MB."
    )


SUITES = {"fp8": read_suite, "int4": read_suite, "nvfp4": read_suite, "moe-fp8": keep_suite}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/benchmark quantized", description=__doc__.partition("\n")[0])
    parser.add_argument("kinds", nargs="*", metavar="|".join(SUITES), default=list(SUITES))
    parser.add_argument("--folder", type=Path, help="on the disk to measure; up to 11 GB are written (default: TMPDIR)")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.kinds) - SUITES.keys():
        parser.error(f"no base is called {unknown.pop()}")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        bench = Bench(Path(scratch).resolve(), arguments.repeats, "quantized_models.py")
        for kind in arguments.kinds:
            SUITES[kind](bench, kind)
            print(f"Load average: {os.getloadavg()[0]:.1f}, on {os.cpu_count()} cores.", flush=True)
            shutil.rmtree(bench.model(kind))
