"""Several writers to one prefix, on a real S3 server on loopback."""

# ruff: noqa: F811 (fixtures are imported)
import hashlib
import json
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.buckets import s3, s3_server  # noqa: F401
from support.cases import PROGRAM
from support.runs import until

from peft_materialize import MaterializeError, materialize
from peft_materialize.common.locations import bucket_lock

pytestmark = pytest.mark.slow
MANIFEST = "merge_manifest.json"


@pytest.fixture(autouse=True)
def quick_lock(monkeypatch):
    for name, seconds in dict(_BEAT_SECONDS=0.2, _PATIENCE_SECONDS=0.5, _POLL_SECONDS=0.05).items():
        monkeypatch.setattr(bucket_lock, name, seconds)


@pytest.fixture
def upload(s3, warm):
    """upload(scale) merges into the bucket, and returns the exit code."""

    def upload(scale, **options):
        try:
            materialize(warm.base, warm.adapter, f"{s3.url}/out", scale=scale, **options)
        except MaterializeError as error:
            return error.exit_code
        return 0

    return upload


@pytest.fixture
def held_writer(s3, warm):
    """held_writer(scale) is a process whose first request for `name` hangs, until `.arrive` is set."""
    started = []

    def start(scale, *flags, name=".safetensors"):
        is_held, arrive = threading.Event(), threading.Event()

        def hold(line):
            if line.startswith("PUT") and line.endswith(name) and not is_held.is_set():
                is_held.set()
                arrive.wait(120)

        s3.fault = hold
        command = [*PROGRAM, *warm.flags, "--output", f"{s3.url}/out", "--scale", str(scale), *flags]
        process = subprocess.Popen(command, env=os.environ | s3.env)
        process.arrive = arrive
        started.append(process)
        assert is_held.wait(120)
        return process

    yield start
    for process in started:
        process.arrive.set()
        process.kill()
        process.wait()


def stored_scale(s3):
    """The scale of the merge in the bucket, which must be whole and have nothing beside it."""
    files = s3.files(f"{s3.url}/out")
    manifest = json.loads(files.pop(MANIFEST))
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    assert digests == {name: record["sha256"] for name, record in manifest["files"].items()}
    [scale] = manifest["options"]["scale"]
    return scale


def test_a_second_writer_exits_3_and_the_slower_first_one_is_whole(s3, upload, held_writer):
    slower = held_writer(0.5)
    assert upload(1, overwrite=True) == 3
    slower.arrive.set()
    assert slower.wait() == 0
    assert stored_scale(s3) == 0.5


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("name", [".safetensors", "out/config.json"])
def test_a_rerun_recovers_and_a_dead_writers_late_request_harms_nothing(s3, upload, held_writer, number, name):
    writer = held_writer(0.5, name=name)
    writer.send_signal(number)
    writer.wait()
    assert upload(1) == 0
    requests = len(s3.log)
    writer.arrive.set()
    until(lambda: len(s3.log) > requests)
    assert stored_scale(s3) == 1


def test_a_writer_on_another_machine_is_waited_out(s3, upload, monkeypatch):
    monkeypatch.setattr(bucket_lock, "_DEAD_SECONDS", 4)
    s3.write(f"{s3.url}/out/.materialize_lock-{0:016x}-{0:012x}-1-0-abcdef", b"heartbeat")
    began = time.monotonic()
    assert upload(1) == 0
    assert time.monotonic() - began > 2
    assert stored_scale(s3) == 1


@pytest.mark.parametrize("own_scale, sharding", [(0.5, {}), (1, {}), (0.5, dict(max_shard_size="12kB"))])
def test_a_writer_that_stalled_and_lost_the_lock_leaves_its_successor_whole(
    s3, upload, monkeypatch, own_scale, sharding
):
    """All of its requests hang, as in a network partition, and arrive once the other has finished."""
    monkeypatch.setattr(bucket_lock, "_DEAD_SECONDS", 4)
    is_cut_off, is_back = threading.Event(), threading.Event()
    own_locks = set()

    def partition(line):
        if not is_cut_off.is_set():
            own_locks.update([line] if "_lock-" in line else [])
            if line.startswith("PUT") and line.endswith(".safetensors"):
                is_cut_off.set()
                is_back.wait(120)
        elif line in own_locks:
            is_back.wait(120)

    s3.fault = partition
    with ThreadPoolExecutor(1) as pool:
        stalled = pool.submit(upload, own_scale, **sharding)
        try:
            assert is_cut_off.wait(120)
            time.sleep(0.5)
            assert upload(1) == 0
        finally:
            is_back.set()
        assert stalled.result() == 3
    assert stored_scale(s3) == 1


@pytest.mark.parametrize("scales", [(1, 1, 1), (0.25, 0.5, 1)])
def test_three_writers_that_start_together(s3, upload, scales):
    together = threading.Barrier(3)
    first_locks = set()

    def all_at_once(line):
        if line.startswith("PUT") and "_lock-" in line and line not in first_locks and len(first_locks) < 3:
            first_locks.add(line)
            together.wait(60)

    s3.fault = all_at_once
    with ThreadPoolExecutor(3) as pool:
        codes = list(pool.map(lambda scale: upload(scale, max_shard_size="12kB"), scales))
    assert {scale for scale, code in zip(scales, codes, strict=True) if code == 0} == {stored_scale(s3)}
    assert upload(2, overwrite=True) == 0
    assert stored_scale(s3) == 2


def test_a_hit_clears_what_a_killed_writer_left_beside_the_model(s3, upload, held_writer):
    writer = held_writer(1, name=MANIFEST)
    writer.kill()
    writer.wait()
    writer.arrive.set()
    until(lambda: MANIFEST in s3.files(f"{s3.url}/out"))
    assert upload(1) == 0
    assert stored_scale(s3) == 1
    assert len(s3.requests("PUT.*safetensors")) == 1


def test_a_store_without_conditional_writes_is_written_all_the_same(s3, upload):
    s3.has_conditional_writes = False
    try:
        assert upload(1) == 0
    finally:
        s3.has_conditional_writes = True
    assert stored_scale(s3) == 1
