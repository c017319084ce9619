"""Inputs and outputs in a bucket, on a real S3 server on loopback."""

# ruff: noqa: F811 (fixtures are imported)
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save
from support.buckets import s3, s3_server  # noqa: F401
from support.cases import cli, codes, snapshot
from support.s3_server import KEY_ID, SECRET

from peft_materialize import MaterializeError, materialize
from peft_materialize.common.errors import Cancelled
from peft_materialize.common.files.digests import LocalFile
from peft_materialize.common.findings import Refused
from peft_materialize.common.options.recipe import make_recipe
from peft_materialize.common.progress import Progress
from peft_materialize.formats.tensors.pickles import read_saved
from peft_materialize.merge.pipeline import run_recipe

pytestmark = pytest.mark.slow
ZERO = Path(__file__).parents[2] / "support" / "zero"
MANIFEST = "merge_manifest.json"


@pytest.fixture
def uploaded(s3, trained):
    """The options for a merge whose inputs and output are all in the bucket."""
    (trained.adapter / "optimizer.pt").write_bytes(b"state")
    base, adapter = s3.put(trained.base, f"{s3.url}/base"), s3.put(trained.adapter, f"{s3.url}/run/checkpoint-1")
    return dict(base=base, adapter=adapter, output=f"{s3.url}/out")


def test_the_merge_is_that_of_the_same_files_on_disk(s3, trained, uploaded):
    result, local = materialize(**uploaded, strict=True), trained.merge()
    assert (result.url, result.path, result.manifest["key"]) == (uploaded["output"], None, local.manifest["key"])
    stored = s3.files(uploaded["output"])
    assert stored.keys() == snapshot(local.path).keys()
    assert stored["model.safetensors"] == (local.path / "model.safetensors").read_bytes()
    assert s3.requests("optimizer") == []


def test_the_config_and_the_manifest_are_sent_last(s3, uploaded):
    materialize(**uploaded, max_shard_size="12kB")
    assert [line.rpartition("/")[2] for line in s3.requests("PUT (?!.*_lock-)")][-2:] == ["config.json", MANIFEST]


@pytest.mark.parametrize("on_a_new_machine", [False, True])
def test_a_rerun_is_a_hit_that_downloads_no_input(s3, uploaded, on_a_new_machine, monkeypatch, tmp_path):
    materialize(**uploaded)
    s3.log.clear()
    if on_a_new_machine:
        monkeypatch.setenv("MATERIALIZE_CACHE", str(tmp_path / "empty"))
    assert materialize(**uploaded).cached
    assert s3.requests(r"PUT|GET .*/(base|run)/.*safetensors") == []


def test_an_input_that_was_saved_again_is_another_merge(s3, trained, uploaded):
    materialize(**uploaded)
    doubled = {key: 2 * values for key, values in load_file(trained.adapter_file).items()}
    s3.write(f"{uploaded['adapter']}/adapter_model.safetensors", save(doubled))
    with pytest.raises(MaterializeError, match="another merge"):
        materialize(**uploaded)
    assert not materialize(**uploaded, overwrite=True).cached


def test_overwriting_leaves_none_of_the_old_shards(s3, uploaded):
    materialize(**uploaded, max_shard_size="12kB")
    assert s3.files(uploaded["output"]).keys() > {"model.safetensors.index.json"}
    files = materialize(**uploaded, overwrite=True).manifest["files"]
    assert s3.files(uploaded["output"]).keys() == {MANIFEST, *files}


@pytest.mark.parametrize("name, words", [("config.json", "edited config.json"), ("chat_template.jinja", "a loader")])
def test_an_output_that_was_tampered_with_is_no_hit(s3, uploaded, name, words):
    materialize(**uploaded)
    s3.write(f"{uploaded['output']}/{name}", s3.files(uploaded["output"])["config.json"].replace(b"llama", b"alpac"))
    with pytest.raises(MaterializeError, match=words):
        materialize(**uploaded)


@pytest.mark.parametrize("output, words", [("notes", "is not a merge"), ("run", "is an input")])
def test_someone_elses_files_are_never_replaced(s3, uploaded, output, words):
    s3.write(f"{s3.url}/notes/config.json", b"mine")
    with pytest.raises(MaterializeError, match=words):
        materialize(**uploaded | {"output": f"{s3.url}/{output}"}, overwrite=True)
    assert s3.requests("PUT|DELETE") == []


def test_a_finding_about_a_bucket_publishes_nothing(s3, uploaded):
    s3.write(f"{uploaded['adapter']}/router.safetensors", save({"model.router.weight": torch.ones(2, 2)}))
    with pytest.raises(Refused, match="weights-unknown"):
        materialize(**uploaded)
    assert s3.files(uploaded["output"]) == {}


def test_the_logit_check_runs_on_a_hit_too(uploaded):
    materialize(**uploaded)
    assert materialize(**uploaded, verify=True).manifest["logits"]["kl_ratio"] < 0.01


def test_a_folder_of_more_than_a_thousand_keys_is_listed_whole(s3, uploaded):
    for number in range(1100):  # these sort before the adapter's files
        s3.write(f"{uploaded['adapter']}/a-{number:04}.log", b"")
    s3.write(f"{uploaded['adapter']}/z.unknown", b"")
    assert codes(materialize(**uploaded)) == ["unused-files"]


def test_dropped_connections_are_ridden_out(s3, trained, uploaded):
    faults = {"GET": iter(["cut", "drop"]), "PUT": iter(["drop"])}
    s3.fault = lambda line: next(faults.get(line[:3], iter(())), None) if "/model.safetensors" in line else None
    materialize(**uploaded)
    assert [list(left) for left in faults.values()] == [[], []]
    assert (
        s3.files(uploaded["output"])["model.safetensors"] == (trained.merge().path / "model.safetensors").read_bytes()
    )


def test_an_upload_that_fails_leaves_nothing(s3, uploaded):
    s3.fault = lambda line: 403 if line.startswith("PUT") and line.endswith(MANIFEST) else None
    with pytest.raises(MaterializeError, match="denied"):
        materialize(**uploaded)
    assert s3.files(uploaded["output"]) == {}


def test_what_a_killed_upload_left_is_no_model_and_is_cleared(s3, uploaded):
    s3.fault = lambda line: 403 if line.startswith("DELETE") or line.endswith("out/tokenizer.json") else None
    with pytest.raises(MaterializeError):
        materialize(**uploaded, max_shard_size="12kB")
    assert not s3.files(uploaded["output"]).keys() & {"config.json", MANIFEST}
    s3.fault = lambda line: None
    files = materialize(**uploaded).manifest["files"]
    assert s3.files(uploaded["output"]).keys() == {MANIFEST, *files}


def test_a_second_writer_keeps_the_manifest_from_being_published(s3, uploaded):
    def interfere(line):
        if line.startswith("PUT") and line.endswith("out/model.safetensors"):
            s3.write(f"{uploaded['output']}/.materialize_upload.json", b'{"upload": "theirs"}')

    s3.fault = interfere
    with pytest.raises(MaterializeError, match="another process"):
        materialize(**uploaded)
    assert MANIFEST not in s3.files(uploaded["output"])


def test_bad_credentials_get_a_clear_error_with_no_secret(s3, uploaded):
    s3.fault = lambda line: 403
    done = cli(*(f"--{name}={value}" for name, value in uploaded.items()), "--json", env=s3.env)
    assert done.returncode == 2
    assert "denied (InvalidAccessKeyId)" in done.stderr
    assert [secret for secret in (KEY_ID, SECRET) if secret in done.stdout + done.stderr] == []


@pytest.mark.parametrize("flag", ["base", "adapter", "output"])
def test_a_url_with_a_password_is_refused_and_not_repeated(uploaded, flag):
    with pytest.raises(MaterializeError, match="password") as caught:
        materialize(**uploaded | {flag: f"s3://{KEY_ID}:{SECRET}@bucket/folder"})
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("flag, name", [("adapter", "run/typo"), ("output", "-typo/out")])
def test_a_place_that_does_not_exist_is_named(s3, uploaded, flag, name):
    with pytest.raises(MaterializeError, match="no such") as caught:
        materialize(**uploaded | {flag: s3.url + ("/" if flag == "adapter" else "") + name})
    assert caught.value.exit_code == 2


def test_a_key_that_may_not_list_the_run_still_merges_its_checkpoint(s3, uploaded):
    s3.fault = lambda line: 403 if line.endswith("?run/") else None
    assert codes(materialize(**uploaded)) == []


@pytest.mark.parametrize("hangs", ["GET .*base/model", "PUT .*out/model"])
def test_cancel_stops_a_request_that_hangs(s3, uploaded, hangs):
    progress, released = Progress(), threading.Event()
    s3.fault = lambda line: (progress.cancelled.set(), released.wait(60), "drop")[2] if re.match(hangs, line) else None
    with ThreadPoolExecutor(1) as pool:
        try:
            assert isinstance(pool.submit(run_recipe, make_recipe(uploaded), progress).exception(30), Cancelled)
        finally:
            released.set()


def test_zeros_optimizer_state_is_not_downloaded(s3):
    checkpoint = ZERO / "full-3" / "checkpoint-2"
    remote = materialize(ZERO / "base", model=s3.put(checkpoint, f"{s3.url}/checkpoint-2"))
    assert remote.manifest["key"] == materialize(ZERO / "base", model=checkpoint).manifest["key"]
    file = LocalFile(next(checkpoint.rglob("*rank_1_*optim_states.pt")))
    state = read_saved(file, 0, file.size, any_class=True)["optimizer_state_dict"]["optimizer_state_dict"]["state"]
    moments = [group[name].offset for group in state.values() for name in ("exp_avg", "exp_avg_sq")]
    sent = [stretch for line, stretch in s3.log if line.endswith(file.path.name)]
    assert sent
    assert [offset for offset in moments if any(offset in stretch for stretch in sent)] == []
