"""A sample of `scripts/architectures --vllm`: a loader that bypasses vLLM's reload, a hybrid, and a container."""

import subprocess

import pytest
from support.vllm_env import ROOT, vllm_bin, vllm_environ

SAMPLE = ["gpt_oss", "falcon_h1", "gemma3"]


@pytest.mark.slow
def test_each_family_is_served_as_trained_and_swaps_as_it_starts():
    command = [vllm_bin() / "python", ROOT / "scripts" / "architectures", "--vllm", *SAMPLE]
    done = subprocess.run(command, env=vllm_environ(), capture_output=True, text=True)
    assert done.stdout.endswith("3 swap, 0 ask for a restart, 0 wrong, 0 not run\n"), done.stdout + done.stderr
