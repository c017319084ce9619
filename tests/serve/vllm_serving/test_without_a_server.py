"""What is refused, or must stay cheap, before any vLLM runs."""

import http.server
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from support.cases import cli, edit_tensors, lora
from support.runs import Run
from support.smol import load
from support.tiny_models import TEXT, save_adapter, save_base
from support.vllm_env import vllm_environ

from peft_materialize import MaterializeError
from peft_materialize.common.findings import Refused
from peft_materialize.common.locations.side_files import side_object
from peft_materialize.common.options.places import Url
from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.attempts.models.request_cache import refuse_shared_cache
from peft_materialize.evaluate.scheduling.executors.local_executor import gpu_slots
from peft_materialize.merge.compute.kernels.kernel import Kernel
from peft_materialize.serve import weights as served_weights
from peft_materialize.serve.confinement import Confinement, read_request, request_for
from peft_materialize.serve.merges import open_for_serving, reopen, spec_of
from peft_materialize.serve.refusals import Forbidden
from peft_materialize.serve.vllm.frontend.api_server import open_to
from peft_materialize.serve.vllm.launcher.dry_run import check_before_start
from peft_materialize.serve.vllm.launcher.installation import plugins_with_ours
from peft_materialize.serve.vllm.launcher.server import Launch
from peft_materialize.serve.vllm.side_folder import files_for_vllm


def test_registering_imports_next_to_nothing():
    script = (
        "import sys; before = set(sys.modules); from peft_materialize.vllm.plugin import register; register();"
        "print(*set(sys.modules) - before)"
    )
    names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    ours = {
        name.removeprefix("peft_materialize") for name in names if name.split(".")[0] not in sys.stdlib_module_names
    }
    packages = {"", ".common", ".serve", ".serve.vllm", ".vllm"}
    assert ours == packages | {".common.errors", ".common.version", ".vllm.plugin"}


OF_0_27 = ["vllm", "vllm/plugins/endpoint_plugins", "vllm/model_executor/model_loader/reload"]


@pytest.mark.parametrize(
    ("folders", "words"), [([], "not installed"), (["vllm"], "lacks a hook"), (OF_0_27, "vLLM 0.28")]
)
def test_a_missing_or_old_vllm_gets_one_clear_error(warm, tmp_path, folders, words):
    for folder in folders:
        (tmp_path / "site" / folder).mkdir(parents=True)
        (tmp_path / "site" / folder / "__init__.py").touch()
    env = {"PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{vllm_environ()['PYTHONPATH']}"}
    for arguments in (["serve", *warm.flags], Run(warm).save(1, 2).arguments("--serve")):
        done = cli(*arguments, env=env)
        assert done.returncode == 2 and done.stderr.count("error:") == 1 and words in done.stderr


def test_other_plugins_stay_on(tmp_path, monkeypatch):
    (info := tmp_path / "other-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: other\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\nchip = a:b\n[vllm.endpoint_plugins]\nroute = a:c\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    assert plugins_with_ours() == "chip,materialize"
    monkeypatch.setenv("VLLM_PLUGINS", "route")
    assert plugins_with_ours() == "materialize,route"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["serve", "--base=B", "--port=70000"], "--port"),
        (["serve", "--base=B", "--allow-adapters=absent"], "is not a folder"),
        (["serve", "--base=B", "--scale=2"], "does not apply to the base"),
        (["serve", "--base=B", "--", "--load_format=auto"], "--load-format is set by materialize"),
        (["serve", "--base=B", "--allow-adapters=.", "--host=0.0.0.0"], "needs an API key"),
        (["swap", "--adapter=A"], "needs --url"),
        (["swap", "--url=127.0.0.1:8000", "--to-base"], "not the URL"),
        (["swap", "--url=file:///v1", "--to-base"], "not the URL"),
        (["swap", "--url=http://127.0.0.1:1/v1"], "exactly one"),
        (["swap", "--url=http://127.0.0.1:1/v1", "--adapter=A", "--trust-remote-code"], "unrecognized"),
    ],
)
def test_bad_flags(command, monkeypatch, arguments, words):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    code, _, errors = command(*arguments)
    assert code == 2 and words in errors


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--serve", "--url=http://127.0.0.1:1/v1"], "give one of them"),
        (["--vllm-args", "--enforce_eager"], "add --serve"),
        (["--serve", "--vllm-args", "--chat-template 'open"], "closing quotation"),
        (["--serve", "--vllm-args", "--port 1"], "--port is set by materialize"),
        (["--url=http://127.0.0.1:1/v1", "--jobs=2"], "one checkpoint at a time"),
    ],
)
def test_bad_flags_of_a_sweep(trained, command, flags, words):
    run = Run(trained).save(1)
    code, _, errors = command(*run.arguments(*flags))
    assert code == 2 and words in errors and not run.results.exists()


def test_a_url_with_no_server_or_with_another_one(command):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        code, _, errors = command("swap", "--url", f"http://127.0.0.1:{closed.getsockname()[1]}/v1", "--to-base")
    assert code == 3 and "no server answers" in errors
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as other:
        threading.Thread(target=other.handle_request).start()
        code, _, errors = command("swap", "--url", f"http://127.0.0.1:{other.server_port}/", "--to-base")
    assert code == 2 and "lacks the routes" in errors


@pytest.mark.parametrize(
    ("command", "is_shared"),
    [
        (["lm_eval", "--use_cache", "db"], True),
        (["/bin/lm-eval", "run", "-c", "db", "--tasks", "{name}"], True),
        (["python", "-m", "lm_eval", "--use_c=db"], True),
        (["sh", "-c", "lm_eval --use_cache db --output_path {results}"], True),
        (["lm_eval", "--config", "config.yaml"], True),
        (["lm_eval", "--use_cache", "db/{name}"], True),
        (["lm_eval", "--cache_requests", "true", "--apply_chat_template"], True),
        (["lm_eval", "--cache_requests", "refresh", "--apply_chat_template"], False),
        (["lm_eval", "--use_cache", "{results}/db"], False),
        (["sh", "-c", "lm_eval --use_cache=$MATERIALIZE_RESULTS/db"], False),
        (["sh", "-c", "lm_eval --cache_requests true"], False),
        (["sh", "-c", "lm_eval --tasks a | grep -c acc; wc -c out"], False),
        (["python", "-c", "pass", "--use_cache", "db"], False),
    ],
)
def test_a_cache_of_lm_eval_must_be_the_rows_own(tmp_path, monkeypatch, command, is_shared):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.yaml").write_text("use_cache: db\n")
    with pytest.raises(MaterializeError, match="the first one's") if is_shared else nullcontext():
        refuse_shared_cache(command)


def test_servers_get_a_gpu_each_without_a_list_of_them(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    assert gpu_slots(2) == [{"CUDA_VISIBLE_DEVICES": "0"}, {"CUDA_VISIBLE_DEVICES": "1"}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tokenization_own.py", "pass"),
        ("tokenizer_config.json", json.dumps({"auto_map": {"AutoTokenizer": ["org/repo--code.Own", None]}})),
    ],
)
def test_trust_in_the_bases_code_does_not_cover_a_requests(trained, name, text):
    started = {"base": str(trained.base), "trust_remote_code": True}
    confinement = Confinement([trained.adapter], started)
    if name.endswith(".py"):  # code is read only if a config names it
        shutil.copy(trained.base / "tokenizer.json", trained.adapter)
        for folder in (trained.base, trained.adapter):
            settings = {"auto_map": {"AutoTokenizer": ["tokenization_own.Own", None]}}
            (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        (trained.base / name).write_text("'the base has other code'")
    (trained.adapter / name).write_text(text)
    with pytest.raises(Forbidden, match="brings code"), confinement.guarding():
        open_for_serving(confinement.options_for({"adapter": [str(trained.adapter)]}), Progress())
    (trained.base / name).write_text(text)
    with confinement.guarding():
        assert open_for_serving(confinement.options_for({"adapter": [str(trained.adapter)]}), Progress()).key


@pytest.mark.parametrize("outside", ["s3://b/run2/c", "s3://b/run/../secret", "gs://b/run/c", "/etc", "checkpoint-1"])
def test_an_allowed_bucket_covers_what_lies_below_it_and_nothing_else(outside):
    confinement, inside = Confinement([Url("s3://b/run")], {"base": "base"}), ["s3://b/run/checkpoint-1"]
    assert confinement.options_for({"adapter": inside})["adapter"] == inside
    with pytest.raises(Forbidden):
        confinement.options_for({"adapter": [outside]})


@pytest.mark.parametrize("name", ["{outside}", "../outside.safetensors", "/no/such/file", "s3://other/weights.bin"])
def test_extra_weights_outside_the_allowed_folder_are_forbidden(trained, name):
    outside = shutil.copy(trained.base / "model.safetensors", trained.root / "outside.safetensors")
    confinement = Confinement([trained.adapter], {"base": str(trained.base)})
    with pytest.raises(Forbidden):
        confinement.options_for({"adapter": [str(trained.adapter)], "extra_weights": [name.format(outside=outside)]})


def test_a_swap_takes_extra_weights_and_keeps_the_servers_tokenizer(trained):
    save_file({"model.norm.weight": torch.full((32,), 2.0)}, trained.adapter / "norm.safetensors")
    tokenizer = shutil.copytree(trained.base, trained.root / "tokenizer", ignore=shutil.ignore_patterns("model.*"))
    confinement = Confinement([trained.adapter], {"base": str(trained.base), "tokenizer": str(tokenizer)})
    asked = read_request(request_for({"adapter": [str(trained.adapter)], "extra_weights": ["norm.safetensors"]}))
    with confinement.guarding():
        operation = open_for_serving(confinement.options_for(asked), Progress())
        assert "model.norm.weight" in operation.plan.changed
    assert reopen(spec_of(operation)).key == operation.key


def test_a_merge_that_was_checked_is_not_computed_again_for_its_checks(trained, monkeypatch):
    def checked(**options):
        operation = open_for_serving(dict(base=trained.base, adapter=trained.adapter, **options), Progress())
        return check_before_start(operation, Launch(["--dtype=bfloat16"]).facts).manifest

    first = checked(dtype="float32")
    monkeypatch.setattr(Kernel, "write", lambda *_, **__: 1 / 0)
    assert checked(dtype="float32") | {"created": ""} == first | {"created": ""}
    with pytest.raises(ZeroDivisionError):
        checked(dtype="float32", scale=0.5)


@pytest.mark.parametrize("free_memory", [0, 10**5, 10**12])
def test_a_worker_gets_the_written_tensors_in_order_whatever_its_batches(case, monkeypatch, free_memory):
    one = case(vocab_size=40_000).train(lora(target_modules=["q_proj", "lm_head"]))  # the head gets huge pages
    monkeypatch.setattr(served_weights, "available_memory", lambda: free_memory)
    weights = served_weights.Weights(open_for_serving(dict(base=one.base, adapter=one.adapter), Progress()))
    sent = dict(weights.named(weights.plan.tensors))
    assert list(sent) == sorted(sent)
    torch.testing.assert_close(sent, load_file(one.merge().path / "model.safetensors"), rtol=0, atol=0)


def test_a_worker_refuses_a_checkpoint_that_changed_after_its_check(trained):
    spec = spec_of(open_for_serving({"base": trained.base, "adapter": trained.adapter, "scale": 2}, Progress()))
    assert reopen(json.loads(json.dumps(spec))).key == spec["key"]
    trained.train(std=0.1)
    with pytest.raises(MaterializeError, match="changed after it was checked"):
        reopen(spec)


def test_inputs_from_the_hub_are_reopened_without_it(hub):
    script = (
        "import json; from peft_materialize.serve.merges import *;"
        "print(json.dumps(spec_of(open_for_serving({'adapter': 'org/adapter'}, Silent()))))"
    )
    spec = json.loads(subprocess.check_output([sys.executable, "-c", script], env=os.environ | hub.env))
    assert spec["labels"] == ["org/base", "org/adapter"]
    assert all(Path(path).is_relative_to(hub.home) for path in (spec["options"]["base"], *spec["options"]["adapter"]))
    assert reopen(spec).key == spec["key"]


@pytest.mark.parametrize(
    ("flags", "variable", "is_open"),
    [
        ({}, "", True),  # vLLM's own default is every address
        ({"host": "0.0.0.0"}, "", True),
        ({"host": "0.0.0.0", "api_key": [""]}, "", True),
        ({"host": "0.0.0.0", "api_key": ["key"]}, "", False),
        ({}, "key", False),
        ({"host": "::1"}, "", False),
        ({"uds": "socket"}, "", False),
    ],
)
def test_a_server_that_others_reach_without_a_key_does_not_swap(monkeypatch, tmp_path, flags, variable, is_open):
    monkeypatch.setenv("VLLM_API_KEY", variable)
    args = Namespace(**{"host": None, "api_key": None, "uds": None} | flags)
    with pytest.raises(Forbidden, match="needs an API key") if is_open else nullcontext():
        Confinement([tmp_path], {}, open_to(args)).refuse_if_off()


def refused_codes(vllm_args=(), **options):
    """The findings that keep a server from starting."""
    try:
        check_before_start(open_for_serving(options, Progress()), Launch(vllm_args).facts)
    except Refused as refusal:
        return [one.code for one in refusal.findings if one.severity == "wrong"]
    return []


@pytest.mark.parametrize(
    ("scale", "vllm_args", "codes"),
    [
        (1e-4, ["--dtype", "bfloat16"], ["serving-cast"]),
        (1, ["--dtype", "bfloat16"], []),
        (1e-4, ["--dtype=float"], []),
        (1e-4, [], []),
    ],
)
def test_a_change_that_vllms_dtype_loses_is_refused(trained, scale, vllm_args, codes):
    assert refused_codes(vllm_args, base=trained.base, adapter=trained.adapter, dtype="float32", scale=scale) == codes


@pytest.mark.parametrize(
    ("stored", "vllm_args", "flag"),
    [
        ("float32", [], "float32"),
        ("float32", ["--dtype=auto"], "float32"),
        ("float32", ["--dtype=half"], None),
        ("bfloat16", [], None),
    ],
)
def test_vllm_is_told_a_dtype_that_it_would_not_choose(trained, stored, vllm_args, flag):
    plan = open_for_serving({"base": trained.merge(dtype=stored).path}, Progress()).plan
    assert Launch(vllm_args).dtype_flag(plan, "auto") == flag


@pytest.mark.parametrize(("target", "codes"), [("lm_head", ["head-tied"]), ("down_proj", [])])
def test_a_head_that_vllm_ignores_is_refused(tmp_path, target, codes):
    base = save_base("llama", tmp_path / "base")
    tf.CohereForCausalLM(tf.CohereConfig(**TEXT, tie_word_embeddings=True)).save_pretrained(base)  # the tokenizer stays
    save_adapter(load(base), lora(target_modules=[target]), tmp_path / "adapter", 0.1)
    assert refused_codes(base=base, adapter=tmp_path / "adapter") == codes


@pytest.mark.parametrize(
    ("vllm_args", "codes"),
    [([], ["cannot-tokenize"]), (["--tokenizer", "T"], []), (["--skip-tokenizer-init"], [])],
)
def test_a_model_without_a_tokenizer_is_refused(trained, vllm_args, codes):
    for file in trained.base.glob("tokenizer*"):
        file.unlink()
    assert refused_codes(vllm_args, model=trained.base) == codes


@pytest.mark.parametrize(("in_sweep", "codes"), [(False, ["changes-nothing"]), (True, [])])
def test_a_sweeps_step_0_reaches_the_server_as_one(case, in_sweep, codes):
    untrained = case().train(std=0)
    options = {"base": untrained.base, "adapter": untrained.adapter, "in_sweep": in_sweep}
    request = request_for(spec_of(open_for_serving(options, Progress()))["options"])
    assert refused_codes(base=untrained.base, **read_request(request)) == codes


@pytest.mark.parametrize("factor", [1, 2])
def test_a_stored_head_is_untied_for_vllm_only_if_it_differs(case, factor):
    tied = case("llama_tied")
    edit_tensors(
        tied.base / "model.safetensors", lambda t: t | {"lm_head.weight": factor * t["model.embed_tokens.weight"]}
    )
    files = files_for_vllm(open_for_serving({"base": tied.base}, Progress()).plan)
    assert side_object(files, "config.json")["tie_word_embeddings"] == (factor == 1)
