"""Real processes that are killed, interrupted, starved of disk and raced."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support.cases import PROGRAM, cli, lora, snapshot

from peft_materialize import MaterializeError, materialize, verify
from peft_materialize.common.files import owners, sink
from peft_materialize.common.files.digests import LocalFile
from peft_materialize.common.files.staging import Staging
from peft_materialize.common.progress import Progress

# Forks a merge for each request, which is killed just before its Nth change to the file system.
KILLER = """
import json, os, signal, sys
import torch
from peft_materialize.cli.main import main
from peft_materialize.merge.compute.kernels import tiles

def run(moment, folder, arguments):
    changes = iter(range(1, 10**6))
    def hook(event, args):
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir")) and next(changes) == moment:
            os.kill(os.getpid(), signal.SIGKILL)
    os.chdir(folder)
    os.dup2(2, 1)
    sys.addaudithook(hook)
    os._exit(main(arguments))

for line in sys.stdin:
    pid = os.fork() or run(*json.loads(line))
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""


@pytest.fixture
def kill_at():
    with subprocess.Popen(
        [sys.executable, "-c", KILLER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:

        def run(moment, folder, arguments):
            print(json.dumps([moment, str(folder), [*map(str, arguments), "--quiet"]]), file=server.stdin, flush=True)
            return int(server.stdout.readline())

        yield run


def is_clean(one):
    names = {path.name for path in one.output.iterdir()}
    whole = {*verify(one.output).manifest["files"], "merge_manifest.json"}
    return names == whole and sorted(path.name for path in one.root.iterdir()) == ["adapter", "base", "output"]


@pytest.mark.slow
@pytest.mark.parametrize("inside", [False, True], ids=["beside", "inside"])
@pytest.mark.parametrize("replacing", [False, True], ids=["new", "replacing"])
def test_sigkill_at_every_change_leaves_it_whole_or_absent(warm, kill_at, replacing, inside):
    inputs = snapshot(warm.root)
    for moment in range(1, 200):
        shutil.rmtree(warm.output, ignore_errors=True)
        if replacing:
            warm.merge(scale=0.5)
        elif inside:
            warm.output.mkdir()
        flags = [*warm.flags, "--output", warm.output, "--max-shard-size", "30kB", "--overwrite"]
        status = kill_at(moment, warm.output if inside else warm.root, flags)
        if (warm.output / "merge_manifest.json").exists():
            verify(warm.output)
        else:
            assert warm.output.exists() == inside
        warm.merge(max_shard_size="30kB")
        assert is_clean(warm), moment
        if status != -signal.SIGKILL:
            break
    assert status == 0 and moment > 15
    assert inputs.items() <= snapshot(warm.root).items()


@pytest.mark.slow
def test_sigkill_at_every_step_of_removing_a_cache_entry(warm, kill_at):
    for moment in range(1, 100):
        entry = materialize(warm.base, warm.adapter)
        (entry.path / "scores.json").write_text("mine")
        assert verify(entry.path)
        status = kill_at(moment, warm.root, ["cache", "remove", entry.manifest["key"]])
        assert (entry.path / "scores.json").read_text() == "mine"
        if status != -signal.SIGKILL:
            break
    assert status == 0 and [path.name for path in entry.path.iterdir()] == ["scores.json"]


@pytest.mark.slow
def test_sigkill_at_every_step_of_removing_an_entry_that_holds_only_our_files(warm, kill_at):
    for moment in range(1, 100):
        entry = materialize(warm.base, warm.adapter)
        assert verify(entry.path)
        status = kill_at(moment, warm.root, ["cache", "remove", entry.manifest["key"]])
        assert not entry.path.exists() or verify(entry.path)
        if status != -signal.SIGKILL:
            break
    assert status == 0 and moment > 3 and not list(entry.path.parent.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_cleans_up(warm, number):
    process = subprocess.Popen(
        [*PROGRAM, *warm.flags, "--output", warm.output, "--dtype", "float32"], stderr=subprocess.PIPE, text=True
    )
    while not list(warm.root.glob(".materialize-*/new/*.safetensors")):  # it is then importing torch
        assert process.poll() is None
        time.sleep(0.005)
    process.send_signal(number)
    assert process.communicate()[1] == "error: interrupted\n"
    assert process.returncode == 128 + number
    assert sorted(path.name for path in warm.root.iterdir()) == ["adapter", "base"]


@pytest.mark.slow
def test_a_failed_write_exits_3_and_keeps_the_old_merge(warm):
    warm.merge(scale=0.5)
    before = snapshot(warm.root)
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # noqa: E731
    done = cli(*warm.flags, "--output", warm.output, "--overwrite", preexec_fn=limit)
    assert done.returncode == 3 and "model.safetensors: File too large" in done.stderr and not done.stdout
    assert snapshot(warm.root) == before and is_clean(warm)


def race(one, flags_of_each):
    start = lambda flags: subprocess.Popen([*PROGRAM, *one.flags, "--json", *flags], stdout=subprocess.PIPE)  # noqa: E731
    return [json.loads(process.communicate()[0]) for process in [start(flags) for flags in flags_of_each]]


@pytest.mark.slow
@pytest.mark.parametrize("into_cache", [False, True])
def test_four_processes_build_one_merge_once(warm, into_cache):
    results = race(warm, [[] if into_cache else ["--output", warm.output]] * 4)
    assert sorted(result["cached"] for result in results) == [False, True, True, True]
    assert [verify(path) for path in {result["path"] for result in results}] == [verify(results[0]["path"])]
    folder = Path(results[0]["path"])
    assert {path.name for path in folder.parent.iterdir()} - {"adapter", "base"} == {folder.name}
    assert {path.name for path in folder.iterdir()} == {*results[0]["manifest"]["files"], "merge_manifest.json"}


@pytest.mark.slow
def test_of_four_different_merges_one_wins_and_the_rest_are_refused(warm):
    results = race(warm, [["--output", warm.output, "--scale", scale] for scale in "1234"])
    [winner] = [result for result in results if "path" in result]
    assert [result["exit_code"] for result in results if result is not winner] == [2, 2, 2]
    assert verify(warm.output).manifest == winner["manifest"] and is_clean(warm)


@pytest.mark.slow
def test_builders_that_do_not_wait_for_each_other_still_publish_one_whole_merge(warm, monkeypatch):
    from concurrent.futures import ThreadPoolExecutor

    monkeypatch.setattr(Staging, "wait_for_earlier_builders", lambda *_: None)
    warm.output.mkdir()
    monkeypatch.chdir(warm.output)
    with ThreadPoolExecutor(4) as pool:
        keys = list(pool.map(lambda n: warm.merge(scale=n, max_shard_size=3000 + n).manifest["key"], range(1, 13)))
    assert verify(warm.output).manifest["key"] in keys and is_clean(warm)


def test_another_machines_staging_is_kept_until_its_heartbeat_is_long_gone(warm):
    with Staging(warm.output) as staging:
        theirs = staging.path.with_name(staging.path.name.replace(owners._machine(), "f" * 12))
    theirs.mkdir()
    os.utime(theirs, (0, time.time() - 600))
    warm.merge()
    assert theirs.exists()
    os.utime(theirs, (0, time.time() - 2 * owners.DEAD_AFTER_SECONDS))
    assert warm.merge().cached and not theirs.exists()


def test_an_input_that_changes_during_the_merge_is_not_published(case, monkeypatch):
    one = case().train(lora())

    def rewrite(self, stage, total):
        if stage == "writing":
            time.sleep(0.02)
            one.adapter_file.write_bytes(one.adapter_file.read_bytes()[:-4] + bytes(4))

    monkeypatch.setattr(Progress, "on_stage", rewrite)
    with pytest.raises(MaterializeError, match="changed while it was being read"):
        one.merge()
    assert not one.output.exists()


@pytest.mark.parametrize("sizes", [[1, 4095, 5_000_000, 3, 2_097_152, 2_097_152, 77], [0], [4096] * 1025])
def test_direct_writes_store_exactly_what_was_hashed(tmp_path, monkeypatch, sizes):
    monkeypatch.setattr(sink, "_DIRECT_FROM", 0)
    chunks, counted = [os.urandom(size) for size in sizes], []
    with sink.FileSink(tmp_path / "file", sum(sizes), counted.append) as file:
        for chunk in chunks:
            file.write(chunk)
        digest = file.finish()
    assert (tmp_path / "file").read_bytes() == b"".join(chunks)
    assert digest == LocalFile(tmp_path / "file").hash() and sum(counted) == sum(sizes)


@pytest.mark.parametrize(
    "words, free_memory, is_direct",
    [([], 1 << 40, True), (["run", "--", "true"], 1 << 40, False), (["run", "--", "true"], 1000, True)],
)
def test_only_a_model_that_is_loaded_next_and_fits_goes_through_the_page_cache(
    warm, command, monkeypatch, words, free_memory, is_direct
):
    asked, memory = [], psutil.virtual_memory()._replace(available=free_memory)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(sink, "_DIRECT_FROM", 20_000)  # the weights, and no side file
    monkeypatch.setattr(sink.FileSink, "_set_direct", lambda _, direct: asked.append(direct))
    assert command(*words[:1], *warm.flags, *words[1:])[0] == 0
    assert (True in asked) == is_direct
