"""RecordCallback under DDP, FSDP, ZeRO and sequence parallelism."""

import importlib.util
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.cases import read_json
from support.trainers import load

from peft_materialize import materialize

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("two-trainers")]
SHARDED = ["fsdp1", "fsdp2", "fsdp2-by-columns"]
KINDS = ["ddp", "talking-attention", "talking-layer", *SHARDED]
if importlib.util.find_spec("deepspeed"):  # scripts/trainers installs it
    KINDS += ["zero2", "zero3"]
    SHARDED += ["zero3"]


@pytest.fixture(scope="module")
def runs(bases, tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("runs"), Path(__file__).parents[1] / "support" / "distributed_training.py"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        group = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]), GLOO_SOCKET_IFNAME="lo")
    group |= dict(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", DS_ACCELERATOR="cpu")
    command = [sys.executable, script, bases("llama"), folder, *KINDS]
    ranks = [subprocess.Popen(command, env=os.environ | group | dict(RANK=n, LOCAL_RANK=n)) for n in "01"]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_training_is_the_same_with_a_record_and_with_one_that_fails_in_one_process(runs, kind):
    seen = read_json(runs / kind / "seen.json")
    assert len(set(seen["plain"])) == 3
    assert seen["plain"] == seen["recorded"] == seen["failing"]
    # Without sharding, only the process that saves takes part.
    assert (runs / kind / "failing/checkpoint-1/materialize_record.json").exists() == (kind not in SHARDED)


@pytest.mark.parametrize("kind", KINDS)
def test_recording_needs_no_collective_operation(runs, kind):
    assert read_json(runs / kind / "seen.json")["collectives"] == []


@pytest.mark.parametrize("kind", KINDS)
def test_the_merge_is_the_trained_model(runs, bases, kind):
    checkpoint = runs / kind / "recorded/checkpoint-3"
    result = materialize(bases("llama"), checkpoint, strict=True, verify=True, dtype="float32")
    assert result.manifest["logits"]["reference"] == ("trainer" if kind in ("ddp", "zero2") else "peft")
    merged = load(result.path)(input_ids=torch.arange(24)[None]).logits
    torch.testing.assert_close(merged, torch.load(runs / kind / "recorded/logits.pt"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_the_fingerprints_are_those_of_an_unsharded_run(runs, kind):
    def frozen(kind):
        fingerprints = read_json(runs / kind / "recorded/checkpoint-3/materialize_record.json")["fingerprints"]
        return {name: fingerprint for name, fingerprint in fingerprints.items() if not fingerprint.get("is_trained")}

    assert len(frozen(kind)) == 19
    assert frozen(kind) == frozen("ddp")
