import importlib.machinery
import json
import shutil
import subprocess
import sys
import types

import psutil
import pytest
from msgspec.structs import replace
from support.cases import edit_json

from peft_materialize import MaterializeError, verify
from peft_materialize.common.files.staging import Staging
from peft_materialize.merge.compute.kernels import plain_lora, steps


@pytest.fixture
def broken_engine(monkeypatch):
    """A merge that applies the adapter backwards, and stamps its output all the same."""
    monkeypatch.setattr(plain_lora, "widest_block", lambda: 0)
    right = steps._low_rank
    monkeypatch.setattr(steps, "_low_rank", lambda edit, matrix: right(replace(edit, scale=-edit.scale), matrix))


def test_a_right_merge_passes_wherever_it_and_its_inputs_moved(trained, command):
    moved = trained.merge().path.rename(trained.root / "moved")
    code, out, _ = command("verify", moved, "--logits", "--json")
    report = json.loads(out)["logits"]
    assert code == 0 and report["kl_ratio"] < 1e-3 and report["top1_agreement"] > 0.9 > report["base_top1_agreement"]
    adapter = trained.adapter.rename(trained.root / "elsewhere")
    code, _, err = command("verify", moved, "--logits")
    assert code == 2 and "gone" in err and str(trained.adapter) in err and "--adapter" in err
    assert command("verify", moved, "--logits", "--adapter", adapter)[0] == 0
    assert command("verify", moved, "--logits", "--adapter", adapter, "--tolerance", "1e-9")[0] == 1


def test_a_wrong_output_fails_though_its_hashes_match(trained, command, broken_engine):
    trained.merge()
    assert command("verify", trained.output)[0] == 0
    code, _, err = command("verify", trained.output, "--logits")
    assert code == 1 and "logits differ" in err


def test_verify_on_the_main_job_comes_before_publishing(trained, command, broken_engine):
    assert command(*trained.flags, "--output", trained.output, "--verify")[:2] == (1, "")
    assert sorted(path.name for path in trained.root.iterdir()) == ["adapter", "base"]


def test_changed_inputs_are_named(trained):
    assert trained.merge(verify=True).manifest["logits"]["kl_ratio"] < 1e-3
    edit_json(trained.adapter_config, lora_alpha=9)
    with pytest.raises(MaterializeError, match=r"has changed since the merge: the adapter's adapter_config\.json"):
        verify(trained.output, logits=True)


@pytest.mark.parametrize(
    "name, text",
    [
        ("p.txt", "t5\r\n\r\nt7\r\n"),
        ("p.jsonl", '"t5\u2028"\n{"prompt": "t7"}\n'),
        ("p.json", '[\n"t5",\n{"text": "t7"}\n]'),
    ],
)
def test_own_prompts(trained, name, text):
    (trained.root / name).write_bytes(text.encode("utf-8-sig"))
    assert verify(trained.merge().path, logits=True, prompts=trained.root / name).logits["positions"] == 2


@pytest.mark.parametrize(
    "name, text", [("p.txt", "\n"), ("p.jsonl", '{"prompt": ""}'), ("p.jsonl", "{"), ("p.json", "1")]
)
def test_bad_prompts_are_refused_before_merging(trained, name, text):
    (trained.root / name).write_text(text)
    trained.refused(name, verify=True, prompts=trained.root / name, dry_run=True)


def test_a_change_too_small_to_see_is_not_called_ok(trained, command):
    code, out, err = command("verify", trained.merge(scale=1e-6, dtype="float32").path, "--logits")
    assert code == 0 and "\ninconclusive: " in out and "proves nothing" in err
    assert command(*trained.flags, "--scale", "1e-6", "--dtype", "float32", "--verify", "--strict")[0] == 1


def test_another_number_of_adapters_is_refused(trained):
    with pytest.raises(MaterializeError, match="built from 1 adapter, and --adapter names 2"):
        verify(trained.merge().path, logits=True, adapter=[trained.adapter] * 2)


def test_a_folder_without_a_manifest_is_not_whole(trained, command):
    assert command("verify", shutil.copytree(trained.base, trained.output))[0] == 1
    assert command("verify", trained.root / "absent")[0] == 2


def test_a_check_that_cannot_fit_says_so_before_merging(trained, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=1000, available=1000))
    monkeypatch.delattr(Staging, "__enter__")
    trained.refused("whole model in fp32", "RecordCallback", "--url", verify=True)


def test_the_check_fetches_no_code_from_the_hub(trained):
    """On a CPU with AVX-512, bitsandbytes fetches a kernel as PEFT imports it, if it finds the package `kernels`."""
    script = """
import os, sys, kernels, peft_materialize
kernels.get_kernel = lambda *arguments, **options: os._exit(9)
peft_materialize.materialize(*sys.argv[1:], verify=True)
assert sys.modules["kernels"] is kernels
"""
    if not importlib.machinery.PathFinder.find_spec("kernels"):
        pytest.skip("the optional package kernels is not installed")
    done = subprocess.run([sys.executable, "-c", script, trained.base, trained.adapter], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
