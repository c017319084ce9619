"""The real client: downloads from the real Hub, and everything else against a server on loopback."""

import json
import shutil
import subprocess
import sys

import pytest
import yaml
from support.cases import EXACT, cli, edit_json, edit_tensors, read_json
from support.hub_server import NARROW, READER, TOKEN
from support.smol import SMOL, load, smol_adapter
from support.tiny_models import logits

from peft_materialize import verify

pytestmark = pytest.mark.slow
PUSH = ["--adapter", "org/adapter", "--push-to", "me/merged", "--max-shard-size", "12kB"]


def run(hub, *arguments, **env):
    done = cli(*arguments, env=hub.env | env)
    assert TOKEN not in done.stdout + done.stderr and READER not in done.stdout + done.stderr
    return done


def downloaded(hub, folder):
    script = f"import huggingface_hub as h; h.snapshot_download('me/merged', local_dir={str(folder)!r})"
    subprocess.run(["env", *(f"{k}={v}" for k, v in hub.env.items()), sys.executable, "-c", script], check=True)
    return folder


def test_a_real_hub_base_online_and_then_offline(tmp_path):
    live = smol_adapter(tmp_path / "adapter")
    edit_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path=SMOL)
    first = json.loads(cli("--adapter", tmp_path / "adapter", "--dtype", "float32", "--json").stdout)
    commit = first["manifest"]["base_commit"]
    assert first["base"] == SMOL and len(commit) == 40
    expected = logits(live)
    with live.disable_adapter():
        assert (logits(load(first["path"])) - expected).norm() < EXACT * (logits(live) - expected).norm()
    for name in (SMOL, f"{SMOL}@{commit}"):
        again = cli(
            "--base", name, "--adapter", tmp_path / "adapter", "--dtype", "float32", env={"HF_HUB_OFFLINE": "1"}
        )
        assert again.stdout == first["path"] + "\n"


def test_a_subfolder_at_a_revision_and_only_the_files_needed(hub, warm):
    (warm.adapter / "optimizer.pt").write_bytes(b"state")
    (warm.base / "pytorch_model.bin").write_bytes(b"stale")
    hub.add("org/base", warm.base)
    commit = hub.add("org/run", warm.adapter, "checkpoint-5/", private=True)
    hub.add("org/run", warm.base)
    done = run(hub, "--adapter", f"org/run/checkpoint-5@{commit}", "--output", warm.output)
    assert done.stdout == f"{warm.output}\n" and done.stderr.count("\n") == 1 and warm.error() < 0.04
    assert read_json(warm.output / "merge_manifest.json")["adapters"] == [
        {"path": "org/run/checkpoint-5", "commit": commit}
    ]
    assert not hub.requests(r"optimizer|\.bin")
    hub.log.clear()
    offline = run(hub, "--adapter", f"org/run/checkpoint-5@{commit}", "--output", warm.output, HF_HUB_OFFLINE="1")
    assert offline.stdout == done.stdout and not hub.log and "warning" not in offline.stderr


@pytest.mark.parametrize(
    "base, code, words",
    [("org/absent", 2, "no such repo"), ("org/base@v9", 2, "no such revision"), ("org/gated", 2, "is gated"),
     ("org/limited", 3, "rate limit")],
)  # fmt: skip
def test_a_repo_that_cannot_be_read(hub, warm, base, code, words):
    hub.add("org/gated", warm.base, gated=True)
    hub.fault = lambda request: 429 if "limited" in request else None
    done = run(hub, "--base", base, "--adapter", warm.adapter, HF_TOKEN=READER)
    assert done.returncode == code and words in done.stderr and base.partition("@")[0] in done.stderr


def test_a_push_is_one_commit_made_with_one_shard_of_scratch(hub, warm, cache):
    scratch = []
    on_disk = lambda: [p.stat().st_size for f in (cache / "uploads-v1", hub.home) for p in f.rglob("*") if p.is_file()]  # noqa: E731
    hub.fault = lambda request: scratch.append(sum(on_disk())) if request.startswith("PUT") else None
    done = run(hub, *PUSH, "--scale", "1")
    repo, card = hub.repos["me/merged"], 2 * (warm.adapter / "README.md").stat().st_size  # its blob, and its link
    assert done.stdout == f"{hub.url}/me/merged\n" and repo.private and len(repo.commits) == 2
    assert len(scratch) > 3 and max(scratch) < 3 * 12_000 + card and not list((cache / "uploads-v1").iterdir())
    manifest = verify(downloaded(hub, warm.output)).manifest
    assert warm.error() < 0.04 and TOKEN not in json.dumps(manifest)
    card = (warm.output / "README.md").read_text()
    assert {"base_model": "org/base", "license": "apache-2.0"}.items() <= yaml.safe_load(card.split("---")[1]).items()
    assert "scale 1.0" in card
    assert json.loads(run(hub, *PUSH, "--json").stdout)["cached"] and len(repo.commits) == 2


def test_a_model_is_replaced_only_on_request_and_its_stale_shards_go(hub, warm):
    (warm.base / "notes.txt").write_text("mine")
    (warm.base / "pytorch_model.bin").write_bytes(b"stale")
    hub.add("me/merged", warm.base)
    refused = run(hub, *PUSH)
    assert refused.returncode == 2 and "--overwrite" in refused.stderr and not hub.requests("PUT")
    assert run(hub, *PUSH, "--overwrite").returncode == 0 and len(hub.repos["me/merged"].commits) == 2
    assert verify(downloaded(hub, warm.output)) and (warm.output / "notes.txt").exists()
    assert run(hub, *PUSH[:3], "org/base", "--overwrite").returncode == 2


@pytest.mark.parametrize(
    "token, exists, downloads",
    [("hf_unknown", False, False), (READER, True, False), (READER, False, False), (NARROW, False, True)],
)
def test_write_access_is_checked_before_any_upload(hub, warm, token, exists, downloads):
    """Only creating a repo shows that a fine-grained token may not, and a repo is created after the plan."""
    if exists:
        hub.add("me/merged", warm.adapter)
    done = run(hub, *PUSH, HF_TOKEN=token)
    assert done.returncode == 2 and "no write access to me/merged" in done.stderr and not hub.requests("PUT|batch")
    assert bool(hub.requests("resolve")) is downloads


def test_a_repo_that_holds_this_merge_refuses_the_flags_that_a_folder_does(hub, warm):
    edit_tensors(warm.adapter_file, lambda tensors: {k: v for k, v in tensors.items() if "layers.1." not in k})
    push = ["--adapter", warm.adapter, *PUSH[2:]]
    assert run(hub, *push, "--allow-partial").returncode == 0
    assert json.loads(run(hub, *push, "--allow-partial", "--json").stdout)["cached"]
    for flags, words in ([], "--allow-partial"), (["--allow-partial", "--lora-r", "16"], "--lora-r"):
        refused = run(hub, *push, *flags)
        assert refused.returncode == 2 and words in refused.stderr and not refused.stdout
    assert len(hub.repos["me/merged"].commits) == 2


def test_a_refused_merge_creates_no_repo(hub, warm):
    shutil.copy(warm.base / "model.safetensors", warm.adapter_file)
    assert run(hub, "--adapter", warm.adapter, *PUSH[2:]).returncode == 2 and "me/merged" not in hub.repos


def test_passing_faults_are_ridden_out(hub, warm):
    faults = {
        "PUT": ["drop", None, 500],
        "batch": [429],
        "/commit/": [500, "drop after"],
        "GET.*model.safetensors": [None, "drop", 429, None, 500],
    }
    hub.fault = lambda request: next(
        (q.pop(0) for key, q in faults.items() if q and hub.requests(key)[-1:] == [request]), None
    )
    done = run(hub, *PUSH, "--public")
    assert done.returncode == 0, done.stderr
    assert not any(faults.values()) and len(hub.repos["me/merged"].commits) == 2 and not hub.repos["me/merged"].private
    assert verify(downloaded(hub, warm.output))


@pytest.mark.parametrize("status, code", [(401, 2), (500, 3)])
def test_a_failed_push_leaves_no_model_and_a_rerun_sends_only_the_rest(hub, warm, status, code):
    hub.fault = lambda request: status if "preupload" in request and len(hub.blobs) == 2 else None
    failed = run(hub, *PUSH)
    assert failed.returncode == code and "the new repo me/merged stays" in failed.stderr
    assert list(hub.repos["me/merged"].files) == [".gitattributes"]
    hub.fault = lambda request: None
    assert run(hub, *PUSH).returncode == 0
    assert len(hub.requests("PUT")) == len(hub.blobs) > 2 and verify(downloaded(hub, warm.output))
