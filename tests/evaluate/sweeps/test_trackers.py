"""The real libraries, offline."""

import json
import sys

import pytest
from support.cases import cli

pytestmark = pytest.mark.slow


def test_scores_reach_tensorboard_once_and_wandb(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    folders = {f"WANDB_{name}_DIR": run.case.root / "wandb" for name in ("CONFIG", "CACHE", "DATA")}
    env = dict(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", **folders)
    run.save(10, 20)
    for trackers in ("tensorboard", "tensorboard,wandb"):
        done = cli(*run.arguments("--include-base", "--report-to", trackers), env=env)
        assert done.returncode == 0 and "warning" not in done.stderr
    events = EventAccumulator(str(run.results / "tensorboard" / "checkpoints")).Reload().Tensors("score")
    assert {event.step: float(make_ndarray(event.tensor_proto)) for event in events} == pytest.approx(
        {10: 0.1, 20: 0.2}
    )
    assert len(events) == 2
    rows = wandb_history(next(run.results.glob("wandb/offline-run-*/*.wandb")))
    assert [(row["checkpoint_step"], row.get("score", row.get("base/score"))) for row in rows] == [
        (0, 0), (10, 0.1), (20, 0.2)
    ]  # fmt: skip


def wandb_history(path):
    """The file is a LevelDB log of protobuf records: a header, and then blocks of 32 kB that hold their pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces, rows = path.read_bytes(), 7, b"", []
    while at < len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # whole, or the last piece
            items, pieces = Record.FromString(pieces).history.item, b""
            rows.append({item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items})
    return list(filter(None, rows))


def test_a_tracker_that_fails_or_is_missing_costs_only_a_warning(run, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    run.results.mkdir()
    (run.results / "tensorboard").write_text("in the way")
    code, _, err = command(*run.save(1).arguments("--report-to", "tensorboard,wandb"))
    assert code == 0 and "--report-to tensorboard failed" in err and 'pip install ".[wandb]"' in err
