"""Downloading from a Hub on loopback."""

import re
import threading

import pytest
from support.cases import cli

pytestmark = pytest.mark.slow


def test_the_shards_of_a_base_are_downloaded_at_the_same_time(hub, warm):
    warm.load().save_pretrained(warm.root / "sharded", max_shard_size="60kB")
    shards = sorted(path.name for path in (warm.root / "sharded").glob("*.safetensors"))
    hub.add("org/sharded", warm.root / "sharded")
    two_at_once = threading.Barrier(2)

    def wait_for_the_other_shard(request):
        if re.match(rf"HEAD .*/({shards[0]}|{shards[1]})$", request):  # a download starts with this, and no ranged read
            two_at_once.wait(30)

    hub.fault = wait_for_the_other_shard
    done = cli("--base", "org/sharded", "--adapter", warm.adapter, "--output", warm.output, env=hub.env)
    assert done.returncode == 0, done.stderr
    assert len(hub.requests(r"HEAD .*\.safetensors$")) == len(shards)
    assert not two_at_once.broken
