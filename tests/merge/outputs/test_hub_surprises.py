"""Dry runs, interrupts, outages and partial copies, with the real client against the Hub on loopback."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest
from markdown_it import MarkdownIt
from support.cases import PROGRAM, cli
from support.hub_server import TOKEN

pytestmark = pytest.mark.slow
PUSH = ["--adapter", "org/adapter", "--push-to", "me/merged"]


@pytest.mark.parametrize(
    "repo, token, words",
    [("me/new", "hf_unknown", "no write access"), ("me/a b", TOKEN, "not a valid Hub id"),
     ("me/taken", TOKEN, "already holds a model"), ("stranger/new", TOKEN, "can write only to me, org"),
     ("org/base", TOKEN, "is an input")],
)  # fmt: skip
def test_a_dry_run_gives_the_refusal_of_the_push(hub, warm, repo, token, words):
    hub.add("me/taken", warm.base)
    real, dry = (cli(*PUSH[:3], repo, *flags, env=hub.env | {"HF_TOKEN": token}) for flags in ([], ["--dry-run"]))
    assert real.returncode == dry.returncode == 2 and real.stderr == dry.stderr and words in dry.stderr
    assert not hub.requests("create|PUT|commit")


def test_neither_a_dry_run_nor_a_mistyped_adapter_makes_a_repo_whose_owner_is_left_out(hub):
    assert cli(*PUSH[:3], "merged", "--public", "--dry-run", env=hub.env).returncode == 0
    assert cli("--adapter", "org/adaptr", "--push-to", "merged", "--public", env=hub.env).returncode == 2
    assert not hub.requests("create|PUT|commit")


@pytest.mark.parametrize(
    "meanwhile, words",
    [("nothing", "was removed again"), ("a commit", "stays: it has changed"),
     ("a pull request", "stays: it has changed"), ("another creator", "stays: this merge did not create it")],
)  # fmt: skip
def test_an_interrupt_removes_only_an_untouched_repo_of_its_own(hub, warm, meanwhile, words):
    uploading, over = threading.Event(), threading.Event()

    def fault(request):
        if "create" in request and meanwhile == "another creator":
            (warm.root / "empty").mkdir()
            hub.add("me/merged", warm.root / "empty", private=True)
        if request.startswith("PUT"):
            uploading.set()
            over.wait(120)

    hub.fault = fault
    with subprocess.Popen([*PROGRAM, *PUSH], env=os.environ | hub.env, stderr=subprocess.PIPE, text=True) as process:
        assert uploading.wait(120)
        if meanwhile == "a commit":
            hub.repos["me/merged"].commit({".gitattributes": b"edited"})
        hub.repos["me/merged"].pull_requests = int(meanwhile == "a pull request")
        process.send_signal(signal.SIGINT)
        said = process.communicate()[1]
    over.set()
    assert process.returncode == 130 and words in said
    assert ("me/merged" in hub.repos) is (meanwhile != "nothing")


def test_a_storage_quota_is_named_in_the_hubs_words(hub):
    reason = "Private repository storage limit reached"
    hub.fault = lambda request: (403, {"X-Error-Message": reason}) if "batch" in request else None
    done = cli(*PUSH, env=hub.env)
    assert done.returncode == 3 and reason in done.stderr and "write access" not in done.stderr
    assert TOKEN not in done.stderr  # this server quotes it


def test_a_rate_limit_is_waited_out_for_as_long_as_the_hub_asks(hub):
    """2 s stands for any length: the backoff alone would come back after 1 s."""
    times = []

    def fault(request):
        if "org/adapter/revision" in request:
            times.append(time.monotonic())
            return (429, {"Retry-After": "2"}) if len(times) <= 2 else None

    hub.fault = fault
    assert cli(*PUSH[:2], env=hub.env).returncode == 0 and times[2] - times[1] >= 2


def test_a_pinned_commit_that_is_all_cached_merges_in_an_outage(hub):
    pinned = [
        word for name in ("base", "adapter") for word in (f"--{name}", f"org/{name}@{hub.repos[f'org/{name}'].head}")
    ]
    first = cli(*pinned, env=hub.env)
    hub.fault = lambda request: 503
    again = cli(*pinned, env=hub.env)
    assert again.returncode == 0 and again.stdout == first.stdout and "warning" not in again.stderr


def test_offline_a_copy_is_trusted_only_if_it_is_known_to_be_whole(hub, warm):
    (warm.adapter / "chat_template.jinja").write_text("{{ messages }}")
    (warm.adapter / "optimizer.pt").write_text("never downloaded")
    hub.add("org/adapter", warm.adapter)
    # What PeftModel.from_pretrained fetches.
    script = "import huggingface_hub as h, sys; [h.hf_hub_download('org/adapter', name) for name in sys.argv[1:]]"
    names = [warm.adapter_config.name, warm.adapter_file.name]
    subprocess.run([sys.executable, "-c", script, *names], env=os.environ | hub.env, check=True)
    flags, offline = ["--base", warm.base, *PUSH[:2]], hub.env | {"HF_HUB_OFFLINE": "1"}

    partial = cli(*flags, env=offline)
    assert partial.returncode == 0 and "warning: the downloaded copy of org/adapter may lack files" in partial.stderr
    assert cli(*flags, "--strict", env=offline).returncode == 1
    online, whole = cli(*flags, env=hub.env), cli(*flags, env=offline)
    assert whole.stdout == online.stdout != partial.stdout and "downloaded copy" not in whole.stderr
    next(hub.home.rglob("chat_template.jinja")).unlink()
    assert "org/adapter lacks chat_template.jinja" in cli(*flags, env=offline).stderr
    next(hub.home.rglob(warm.adapter_file.name)).unlink()
    refused = cli(*flags, env=offline)
    assert refused.returncode == 2 and "adapter_model.safetensors is not in the Hub cache" in refused.stderr


def test_a_folders_name_stays_text_in_the_model_card(hub, warm):
    names = ["a`<img src=x>`b", "``<b>\n\n<hr>"]
    adapters = [word for name in names for word in ("--adapter", shutil.copytree(warm.adapter, warm.root / name))]
    done = cli(*adapters, "--scale=0.5", *PUSH[2:], "--json", env=hub.env)
    assert not json.loads(done.stdout)["cached"]
    page = MarkdownIt().render(hub.repos["me/merged"].files["README.md"].decode().split("---\n", 2)[2])
    assert "<code>a`&lt;img src=x&gt;`b</code>" in page and "<code>``&lt;b&gt;  &lt;hr&gt;</code>" in page
