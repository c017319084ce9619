"""Checkpoints that two real FSDP processes wrote."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from support.tiny_models import save_base


def write_fsdp_runs(root):
    for family in ("llama", "llama_tied", "qwen3_moe"):
        save_base(family, root / family, torch.bfloat16)
    env = os.environ | dict(GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")
    program = [sys.executable, "-m", "support.fsdp_training", root]
    ranks = [subprocess.Popen([*program, str(rank)], env=env, cwd=Path(__file__).parents[1]) for rank in range(2)]
    try:
        assert [rank.wait(900) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return root
