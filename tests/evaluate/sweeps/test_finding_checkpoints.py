"""A sweep finds each trainer's checkpoints: in a folder, by a glob, and in a bucket."""

# ruff: noqa: F811 (fixtures are imported)
import json
import shutil
import threading
import time

import pytest
import torch
from support.buckets import s3, s3_server  # noqa: F401
from support.cases import edit_tensors, read_json

from peft_materialize import MaterializeError, compare
from peft_materialize.common.options.places import Url
from peft_materialize.evaluate.runs.checkpoints import StepSelection, choose, find_checkpoints, run_folder

KEEP = ["sh", "-c", """cp -RL "$0" "$1/model"; echo '{"acc": 1}' > "$1/metrics.json" """, "{model}", "{results}"]


def lay_out(run, *folders):
    for folder in folders:
        (run / folder).mkdir(parents=True)
        (run / folder / "adapter_model.safetensors").touch()


def found_in(run):
    return [(one.step, one.name) for one in find_checkpoints(run)]


@pytest.mark.parametrize(
    "folders, expected",
    [
        (["step_20", "step_3", "tmp_step_40"], [(3, "step_3"), (20, "step_20")]),  # NeMo-RL
        (["epoch_1_step_30", "epoch_0_step_9"], [(9, "epoch_0_step_9"), (30, "epoch_1_step_30")]),  # Automodel
        (["global_step5", "global_step5_hf", "best_global_step5_hf"], [(5, "global_step5_hf")]),  # OpenRLHF
        (["_actor/global_step5", "_critic/global_step5"], [(5, "global_step5")]),
        (["weights/step_5", "checkpoints/step_5", "rollouts/step_6"], [(5, "step_5")]),  # prime-rl
        (["global_step_5/policy", "global_step_5_evals"], [(5, "global_step_5")]),  # SkyRL
        (["sampler_weights/000020"], [(20, "000020")]),  # Tinker
        (["ckpt_20", "ckpt_3", "tmp_ckpt_40", "best"], [(3, "ckpt_3"), (20, "ckpt_20")]),
        (["iter_0000010", "iter_0000002"], [(2, "iter_0000002"), (10, "iter_0000010")]),
        (["50000", "100000"], [(50000, "50000"), (100000, "100000")]),
        (["step9-loss0.52", "e10-loss0.31"], [(9, "step9-loss0.52"), (10, "e10-loss0.31")]),
    ],
)
def test_the_step_comes_from_the_name(tmp_path, folders, expected):
    lay_out(tmp_path, *folders)
    assert found_in(tmp_path) == expected


def test_a_numbered_folder_without_weights_is_no_checkpoint_and_deepspeeds_state_makes_no_run(tmp_path):
    lay_out(tmp_path, "save5")
    (tmp_path / "save5" / "global_step5").mkdir(), (tmp_path / "logs2").mkdir()
    assert found_in(tmp_path) == [(5, "save5")]


@pytest.mark.parametrize("holder", ["", "Qwen3-8B/"])
def test_a_folder_that_holds_runs_stands_for_its_only_one_or_lists_them(tmp_path, holder):
    lay_out(tmp_path, f"{holder}v0-20260101-120000/checkpoint-5")
    (tmp_path / holder / "v0-20260101-120000" / "adapter_model.safetensors").touch()  # the final save
    (tmp_path / "results" / "checkpoint-5").mkdir(parents=True)
    assert run_folder(tmp_path) == tmp_path / holder / "v0-20260101-120000"
    lay_out(tmp_path, f"{holder}v1-20260102-120000/checkpoint-5")
    with pytest.raises(MaterializeError, match=r"2 runs: .*v0-.* and .*v1-"):
        run_folder(tmp_path)


def test_tinkers_list_names_its_downloads(tmp_path):
    records = [dict(name="000020", batch=20), dict(name="final", batch=0, epoch=1)]
    (tmp_path / "checkpoints.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    with pytest.raises(MaterializeError, match="download each"):
        choose(tmp_path, StepSelection(()))
    lay_out(tmp_path, "000020", "final")
    assert found_in(tmp_path) == [(20, "000020"), (21, "final")]


def test_a_glob_counts_a_link_once_and_passes_over_what_holds_no_weights(tmp_path):
    lay_out(tmp_path, "it7/policy", "it10/policy", "final/policy")
    (tmp_path / "LATEST").symlink_to("it10"), (tmp_path / "logs2" / "policy").mkdir(parents=True)
    assert found_in(tmp_path / "*" / "policy") == [(7, "it7"), (10, "it10"), (11, "final")]


def test_a_folder_with_brackets_in_its_name_is_no_glob(tmp_path):
    lay_out(tmp_path / "lr[1]", "checkpoint-5")
    assert found_in(tmp_path / "lr[1]") == [(5, "checkpoint-5")]


def test_a_run_of_megatrons_is_refused_with_its_converter(tmp_path):
    (tmp_path / "iter_0000100").mkdir()
    (tmp_path / "iter_0000100" / "common.pt").touch()
    with pytest.raises(MaterializeError, match="Megatron Bridge"):
        choose(tmp_path, StepSelection(()))


@pytest.fixture
def run(trained):
    """Two steps, each with the adapter in `actor/`. The second is the trained one."""
    for step in (1, 2):
        shutil.copytree(trained.adapter, trained.root / "run" / f"save{step}" / "actor")
        (trained.root / "run" / f"save{step}" / "trainer_state.json").write_text('{"max_steps": 2}')
    edit_tensors(trained.root / "run/save1/actor/adapter_model.safetensors", lambda t: {k: v / 2 for k, v in t.items()})
    return trained.root / "run"


def sweep(command, trained, checkpoints, *flags):
    places = ["--base", trained.base, "--checkpoints", checkpoints, "--results", trained.root / "results"]
    code, _, errors = command("sweep", *places, "--strict", *flags, "--", *KEEP)
    assert code == 0, errors
    return trained.root / "results"


@pytest.mark.parametrize("flags", [[], ["--watch"]])
def test_a_sweep_over_a_glob(command, trained, run, flags):
    assert trained.error(sweep(command, trained, run / "*" / "actor", *flags) / "save2" / "model") < 0.04


def test_a_watched_checkpoint_keeps_the_large_files_that_its_merge_reads(command, trained, run):
    (run / "save2" / "actor" / "tokenizer").mkdir()
    for file in trained.base.glob("tokenizer*"):
        shutil.copy(file, run / "save2" / "actor" / "tokenizer")
    (run / "save2" / "actor" / "tokenizer" / "tokenizer.model").write_bytes(bytes(2 << 20))
    torch.save({"state": {0: {"exp_avg": torch.ones(1 << 19)}}}, run / "save2" / "actor" / "adam.pt")
    results = sweep(command, trained, run / "*" / "actor", "--watch")
    assert (results / "save2" / "model" / "tokenizer.model").stat().st_size == 2 << 20


@pytest.mark.slow
def test_a_sweep_over_a_bucket_and_its_rerun(command, trained, run, s3):
    results = sweep(command, trained, f"{s3.put(run, f'{s3.url}/run')}/*/actor", "--include-base")
    assert trained.error(results / "save2" / "model") < 0.04
    assert read_json(results / "save2" / "outcome.json")["checkpoint"] == f"{s3.url}/run/save2/actor"
    s3.log.clear()
    sweep(command, trained, f"{s3.url}/run/*/actor", "--include-base")
    assert [line for line, sent in s3.log if line.endswith(".safetensors") and len(sent) > 2000] == []
    assert compare(results, target="acc", strict=True).pick.checkpoint == Url(f"{s3.url}/run/save1/actor")
    time.sleep(1)  # S3 gives times in whole seconds
    s3.put(run / "save2" / "actor", f"{s3.url}/run/save1/actor")
    with pytest.raises(MaterializeError, match="checkpoint-changed"):
        compare(results)


@pytest.mark.slow
def test_a_base_in_a_bucket_is_downloaded_once(command, trained, run, s3, cache):
    weights = (trained.base / "model.safetensors").stat().st_size
    places = ["--base", s3.put(trained.base, f"{s3.url}/base"), "--checkpoints", run / "*" / "actor"]
    s3.log.clear()
    assert command("sweep", *places, "--results", trained.root / "results", "--include-base", "--", *KEEP)[0] == 0
    assert weights <= sum(len(sent) for line, sent in s3.log if line.endswith("model.safetensors")) < 1.2 * weights
    assert trained.error(trained.root / "results" / "save2" / "model") < 0.04
    assert list(cache.glob("copies-v1/*")) == []


@pytest.mark.slow
def test_watching_a_bucket_waits_for_the_last_checkpoint(command, trained, run, s3):
    def save(step):
        s3.put(run / f"save{step}" / "actor", f"{s3.url}/run/checkpoint-{step}")
        s3.write(f"{s3.url}/run/checkpoint-{step}/trainer_state.json", b'{"max_steps": 2}')

    save(1)
    (later := threading.Timer(3, save, [2])).start()
    results = sweep(command, trained, f"{s3.url}/run", "--watch")
    later.join()
    assert trained.error(results / "checkpoint-2" / "model") < 0.04


def test_one_checkpoint_in_place_of_a_run_gets_a_hint_that_works(command, trained):
    places = ["--base", trained.base, "--checkpoints", trained.adapter, "--results", trained.root / "results"]
    code, _, errors = command("sweep", *places, "--", *KEEP)
    assert code == 2 and f"--checkpoints '{trained.adapter}*'" in errors
    assert trained.error(sweep(command, trained, f"{trained.adapter}*") / "adapter" / "model") < 0.04
