"""Run the commands of docs/walkthrough.md, with vLLM on the CPU, and time each.

    "$(scripts/env)/bin/python" scripts/walkthrough [FOLDER] [--also COMMAND]

It needs scripts/vllm-env, and downloads SmolLM2-135M-Instruct.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests"))
from support.smol import smol_folder  # noqa: E402
from support.vllm_env import inspect_bin, vllm_bin, vllm_environ  # noqa: E402


def commands():
    page = (ROOT / "docs" / "walkthrough.md").read_text().replace("\\\n", " ")
    return re.findall(r"^\$ (.*)", page, re.MULTILINE)


def programs(folder):
    """What the page takes to be installed."""
    lines = {
        "materialize": f"{vllm_bin()}/python -m peft_materialize",
        "python": sys.executable,
    }
    folder.mkdir(exist_ok=True)
    for name, line in lines.items():
        (folder / name).write_text(f'#!/bin/sh\nexec {line} "$@"\n')
        (folder / name).chmod(0o755)
    for launcher in (vllm_bin() / "lm_eval", inspect_bin() / "inspect"):
        (folder / launcher.name).unlink(missing_ok=True)
        (folder / launcher.name).symlink_to(launcher)
    return folder


def set_up(folder):
    """Copy the example's files into the folder, and return the environment for its commands."""
    smol_folder()
    shutil.copytree(Path(__file__).parent / "example", folder, dirs_exist_ok=True)
    env = vllm_environ(MATERIALIZE_CACHE=folder / ".cache", HF_DATASETS_CACHE=folder / ".datasets", OMP_NUM_THREADS=2)
    env["PATH"] = f"{programs(folder / '.bin')}:{env['PATH']}"
    return env


def main(folder, more):
    env = set_up(folder)
    for command in [*commands(), *more]:
        print(f"\n$ {command}", flush=True)
        began = time.monotonic()
        subprocess.run(command, shell=True, cwd=folder, env=env, check=True)
        print(f"({time.monotonic() - began:.0f} s)", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, help="keeps the run and its results")
    parser.add_argument("--also", action="append", default=[], help="one more command, after the page's")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main((flags.folder or Path(scratch)).resolve(), flags.also)
