"""Running real vLLM, in the environment that scripts/vllm-env keeps."""

import functools
import hashlib
import json
import os
import shutil
import subprocess
import tempfile
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest

from support.cases import need

ROOT = Path(__file__).parents[2]
KEPT = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "peft-materialize-dev")
SETTINGS = dict(
    VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1",
    HF_DATASETS_OFFLINE="1", VLLM_TARGET_DEVICE="cpu", VLLM_CPU_OMP_THREADS_BIND="nobind", OMP_NUM_THREADS="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0", TORCHDYNAMO_DISABLE="1",
)  # fmt: skip
LIMITS = dict(dtype="bfloat16", enforce_eager=True, max_model_len=256, max_num_seqs=4, max_num_batched_tokens=256)
SMALL = LIMITS | dict(kv_cache_memory_bytes=100_000_000)


def vllm_bin():
    """Outside CI, only an environment that was built before is used: building one takes ten minutes."""
    if os.environ.get("MATERIALIZE_TEST_WITHOUT_VLLM"):
        pytest.skip("vLLM CANNOT BE BUILT ON THIS CPU")
    need(list(KEPT.glob("vllm-*/built")) and shutil.which("bash"), "vLLM (run scripts/vllm-env)")
    return Path(subprocess.check_output([ROOT / "scripts" / "vllm-env"], text=True).strip(), "bin")


def inspect_bin():
    need((KEPT / "inspect" / "stamp").exists(), "Inspect (run scripts/inspect-env)")
    return KEPT / "inspect" / "bin"


@functools.cache
def _entry_points():
    """A folder with the metadata that pip would write. Nothing is installed, as all checkouts share the environment."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    text = "".join(
        f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in points.items())
        for group, points in groups.items()
    )
    folder = KEPT / f"entry-points-{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    if not folder.exists():
        (info := Path(tempfile.mkdtemp(dir=KEPT), "peft_materialize-0.dist-info")).mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: peft-materialize\nVersion: 0\n")
        (info / "entry_points.txt").write_text(text)
        with suppress(OSError):  # another test was first
            info.parent.rename(folder)
    return folder


def vllm_environ(**more):
    """With this checkout, its plugins and `support`, as if they were installed."""
    path = os.pathsep.join(map(str, [ROOT / "src", _entry_points(), ROOT / "tests"]))
    # vLLM's environment has no compiled modules. Letting it keep them halves each later start.
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return inherited | SETTINGS | {"PYTHONPATH": path} | {name: str(value) for name, value in more.items()}


def as_flags(options):
    texts = {name: json.dumps(value) if isinstance(value, dict) else value for name, value in options.items()}
    return [f"--{name}" + ("" if value is True else f"={value}") for name, value in texts.items()]
