"""RecordCallback under DDP and FSDP."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.cases import read_json

from peft_materialize import materialize

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("two-trainers")]
KINDS = ["ddp", "fsdp1", "fsdp2"]


@pytest.fixture(scope="module")
def runs(bases, tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("runs"), Path(__file__).parents[1] / "support" / "distributed_training.py"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        group = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]), GLOO_SOCKET_IFNAME="lo")
    group |= dict(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    command = [sys.executable, script, bases("llama"), folder, *KINDS]
    ranks = [subprocess.Popen(command, env=os.environ | group | dict(RANK=n, LOCAL_RANK=n)) for n in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_training_is_the_same_with_a_record_and_with_one_that_fails_in_one_process(runs, kind):
    losses = read_json(runs / kind / "losses.json")
    assert len(set(losses["plain"])) == 3
    assert losses["plain"] == losses["recorded"] == losses["failing"]
    # Without sharding, only the process that saves runs the model.
    assert (runs / kind / "failing/checkpoint-3/materialize_record.json").exists() == (kind == "ddp")


@pytest.mark.parametrize("kind", KINDS)
def test_the_merge_is_the_recorded_model(runs, bases, kind):
    checkpoint = runs / kind / "recorded/checkpoint-3"
    report = materialize(bases("llama"), checkpoint, strict=True, verify=True, dtype="float32").manifest["logits"]
    assert report["reference"] == "trainer"
    assert abs(report["kl_ratio"]) < 1e-6
    assert len(read_json(checkpoint / "materialize_record.json")["fingerprints"]) == 21
