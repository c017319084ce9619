"""`scripts/test --gpu`, as far as a machine without a GPU can run it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def run(*flags):
    env = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    command = [Path(__file__).parents[1] / "scripts" / "test", "--gpu", *flags]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_without_a_gpu_it_fails_and_says_why():
    done = run()
    assert done.returncode == 1
    assert "nothing was checked" in done.stderr
    assert "ok" not in done.stdout


def test_every_check_passes_a_rehearsal_on_the_cpu():
    done = run("--device", "cpu", "--model", "1 layer")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("\nok ") == 5
