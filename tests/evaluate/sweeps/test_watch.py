import errno
import os
import shutil
import signal
import subprocess
import time

import pytest
from support.cases import PROGRAM, read_json
from support.runs import until

from peft_materialize import materialize
from peft_materialize.common.progress import Progress

pytestmark = pytest.mark.slow


def secured(run, step):
    """The secured copies of a checkpoint that are whole."""
    places = [path.parent for path in run.results.glob(".secured/*/*/.origin") if path.is_symlink()]
    return [found for place in places for found in place.glob(f"run/checkpoint-{step}")]


def secured_and_deleted(run, step, **state):
    run.finish(step, **state)
    copy = until(lambda: [one for one in secured(run, step) if (one / "trainer_state.json").exists()])[0]
    shutil.rmtree(run.folder / f"checkpoint-{step}")
    return copy


@pytest.mark.parametrize("links", [True, False])
def test_checkpoints_that_are_deleted_while_they_wait_are_evaluated(run, background, monkeypatch, links):
    def refuse(*_, **__):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    if not links:
        monkeypatch.setattr(os, "link", refuse)
    hold = run.hook("hold-checkpoint-1")
    sweep = background("--watch")
    run.save(1)
    time.sleep(2.5)
    assert run.names() == []  # its tokenizer and trainer state are still to come
    (run.folder / "checkpoint-1" / "chat_template.jinja").write_text("late")
    run.finish(1)
    keys = {}
    for step in (2, 3, 4):
        (run.save(step).folder / f"checkpoint-{step}" / "optimizer.pt").write_bytes(bytes(2 << 20))
        keys[step] = materialize(run.case.base, run.folder / f"checkpoint-{step}", run.case.root / str(step)).manifest
        assert (secured_and_deleted(run, step) / "optimizer.pt").stat().st_size == 0
    run.finish(5, max_steps=5)
    hold.unlink()
    assert sweep.result(120) == 0 and run.names() == [f"checkpoint-{step}" for step in (1, 2, 3, 4, 5)]
    assert "chat_template.jinja" in run.seen()[0]["files"] and not (run.results / ".secured").exists()
    for step, expected in keys.items():
        manifest = read_json(run.results / f"checkpoint-{step}" / "merge_manifest.json")
        assert all(manifest[name] == expected[name] for name in ("key", "adapter", "files", "warnings"))


def test_deleting_a_link_during_the_merge_is_no_change(trained, monkeypatch):
    os.link(trained.adapter_file, link := trained.root / "link")

    def delete(self, stage, total):
        if stage == "writing":
            time.sleep(0.02)
            link.unlink()

    monkeypatch.setattr(Progress, "on_stage", delete)
    assert trained.merge().manifest["layers_merged"] == 4 and not link.exists()


def test_a_full_disk_costs_waiting_checkpoints_which_get_a_row(run, background, monkeypatch, capfd):
    hold = run.finish(1, 2).hook("hold-checkpoint-1")
    sweep = background("--watch")
    until((run.results / "checkpoint-2" / "merge_manifest.json").exists)
    copy, usage = secured_and_deleted(run, 3), shutil.disk_usage(run.folder)
    with monkeypatch.context() as full:
        full.setattr(shutil, "disk_usage", lambda path: usage._replace(free=100))
        until(lambda: not copy.exists())
    run.finish(4, max_steps=4)
    hold.unlink()
    assert sweep.result(120) == 0 and list(run.statuses().values()) == ["ok", "ok", "skipped", "ok"]
    assert "checkpoint-3 skipped: the checkpoint was deleted, and could not be kept" in capfd.readouterr().err


def test_a_checkpoint_that_came_and_went_unseen_gets_a_row(run, background):
    run.finish(10, save_steps=10)
    sweep = background("--watch")
    until(run.seen)
    run.finish(30, save_steps=10, max_steps=30)
    assert sweep.result(120) == 0 and list(run.statuses().values()) == ["ok", "skipped", "ok"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_what_an_interrupted_sweep_secured_is_evaluated_by_the_next(run, command, number):
    hold = run.hook("hold-checkpoint-1")
    with subprocess.Popen([*PROGRAM, *run.arguments("--watch")]) as process:
        try:
            for step in (1, 2, 3):
                secured_and_deleted(run, step)
            until(run.seen)
        finally:
            process.send_signal(number)
    hold.unlink()
    assert command(*run.finish(4, max_steps=4).arguments("--watch"))[0] == 0
    assert list(run.statuses().values()) == ["ok"] * 4 and not (run.results / ".secured").exists()


def test_watch_follows_verls_marker_and_stops_when_idle(run, background):
    run.save(1, 2, prefix="global_step_")
    (run.folder / "latest_checkpointed_iteration.txt").write_text("1")
    assert background("--watch", "--idle-timeout", "2s").result(60) == 0 and run.names() == ["global_step_1"]


def test_what_a_watch_could_not_evaluate_is_named(run, command):
    (run.finish(1, 2).folder / "checkpoint-2" / "adapter_model.safetensors").write_bytes(b"cut")
    code, _, err = command(*run.arguments("--watch", "--idle-timeout", "1s", "--steps", "1,2,7"))
    assert code == 1 and list(run.statuses().values()) == ["ok", "failed"] and "had no step 7" in err
