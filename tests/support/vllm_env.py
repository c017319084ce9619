"""Running real vLLM, in the environment that scripts/vllm-env keeps."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support.cases import need

ROOT = Path(__file__).parents[2]
SETTINGS = dict(
    VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1",
    HF_DATASETS_OFFLINE="1", VLLM_TARGET_DEVICE="cpu", VLLM_CPU_KVCACHE_SPACE="1", VLLM_CPU_OMP_THREADS_BIND="nobind",
    OMP_NUM_THREADS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0", TORCHDYNAMO_DISABLE="1", PYTHONPATH=str(ROOT / "src"),
)  # fmt: skip
LIMITS = dict(dtype="bfloat16", enforce_eager=True, max_model_len=256, max_num_seqs=4, max_num_batched_tokens=256)


def vllm_bin():
    """Outside CI, only an environment that was built before is used: building one takes ten minutes."""
    if os.environ.get("MATERIALIZE_TEST_WITHOUT_VLLM"):
        pytest.skip("vLLM CANNOT BE BUILT ON THIS CPU")
    kept = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "peft-materialize-dev")
    need(list(kept.glob("vllm-*/built")) and shutil.which("bash"), "vLLM (run scripts/vllm-env)")
    return Path(subprocess.check_output([ROOT / "scripts" / "vllm-env"], text=True).strip(), "bin")


def vllm_environ(**more):
    # vLLM's environment has no compiled modules. Letting it keep them halves each later start.
    return {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"} | SETTINGS | more
