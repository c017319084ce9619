"""Uploads by the real Xet client. The server on loopback puts each file together again from its chunks."""

import pytest
from support.cases import cli
from support.hub_server import XET_ENV

from peft_materialize import verify

pytestmark = pytest.mark.slow
PUSH = ["--adapter", "org/adapter", "--push-to", "me/merged", "--max-shard-size", "12kB"]


def test_a_failed_upload_is_finished_by_a_rerun_that_sends_no_block_twice(hub, warm):
    hub.fault = lambda request: 500 if "/xorbs/" in request and len(hub.blobs) == 2 else None
    failed = cli(*PUSH, env=hub.env | XET_ENV)
    assert failed.returncode == 3
    assert "the Hub's storage answered HTTP 500" in failed.stderr
    assert list(hub.repos["me/merged"].files) == [".gitattributes"]

    sent_before = {f"POST /v1/xorbs/default/{xorb}" for xorb in hub.xorbs}
    hub.log.clear()
    hub.fault = lambda request: None
    done = cli(*PUSH, "--quiet", env=hub.env | XET_ENV)
    assert done.returncode == 0
    assert "%" not in done.stderr  # Xet's own progress bars
    assert len(sent_before) == 2
    assert not sent_before & {*hub.requests("/xorbs/")}
    assert not hub.requests("PUT")
    warm.output.mkdir()
    for name, data in hub.repos["me/merged"].files.items():
        (warm.output / name).write_bytes(data)
    assert verify(warm.output)
    assert warm.error() < 0.04


@pytest.mark.parametrize(
    "route, status, code, words",
    [("xet-write-token", 403, 3, "storage quota"), ("/xorbs/", 403, 3, "storage quota"),
     ("xet-write-token", 401, 2, "no write access")],
)  # fmt: skip
def test_a_refusal_does_not_blame_the_network(hub, route, status, code, words):
    hub.fault = lambda request: status if route in request else None
    done = cli(*PUSH, env=hub.env | XET_ENV)
    assert done.returncode == code
    assert words in done.stderr
    assert "network" not in done.stderr
