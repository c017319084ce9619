"""From one checkpoint to the next in vLLM: `swap`, beside merging and starting vLLM again."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.vllm_env import LIMITS, vllm_bin, vllm_environ

SWAP = f"""
import sys, time, vllm
from peft_materialize.vllm import swap
llm = vllm.LLM(sys.argv[1], **{LIMITS})
for adapter in sys.argv[2:]:
    began = time.monotonic()
    swap(llm, sys.argv[1], adapter)
    llm.generate("Hello", vllm.SamplingParams(max_tokens=1))
    print("\\nswapped", time.monotonic() - began)
"""
RESTART = f"""
import sys, vllm
from peft_materialize import materialize
vllm.LLM(str(materialize(*sys.argv[1:]).path), **{LIMITS}).generate("Hello", vllm.SamplingParams(max_tokens=1))
"""


def main(folder):
    from support.smol import smol_adapter, smol_folder

    adapters = [folder / str(number) for number in range(3)]
    for number, adapter in enumerate(adapters, 1):
        smol_adapter(adapter, std=0.02 * number)

    def run(script, *arguments):
        began, env = time.monotonic(), vllm_environ(MATERIALIZE_CACHE=str(folder / "cache"))
        command = [vllm_bin() / "python", "-c", script, smol_folder(), *arguments]
        return subprocess.run(
            command, env=env, check=True, capture_output=True, text=True
        ).stdout, time.monotonic() - began

    swapped = median(
        float(line.split()[1]) for line in run(SWAP, *adapters)[0].splitlines() if line.startswith("swapped")
    )
    restarted = run(RESTART, adapters[0])[1]
    print(
        f"To the first token: swap {swapped:.1f} s, merge and restart {restarted:.1f} s ({restarted / swapped:.0f}×)."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
