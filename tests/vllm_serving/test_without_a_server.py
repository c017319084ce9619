"""What is refused, or must stay cheap, before any vLLM runs."""

import http.server
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import nullcontext
from pathlib import Path

import pytest
from support.cases import cli, edit_tensors
from support.runs import Run
from support.vllm_env import vllm_environ

from peft_materialize import MaterializeError
from peft_materialize.progress import Progress
from peft_materialize.serving.confinement import Confinement
from peft_materialize.serving.merges import Warnings, open_for_vllm, order_for, reopen
from peft_materialize.serving.refusals import Forbidden
from peft_materialize.sources.side_files import side_object
from peft_materialize.sweeping.executors.local_executor import gpu_slots
from peft_materialize.sweeping.models.request_cache import refuse_shared_cache
from peft_materialize.vllm.launcher.installation import plugins_with_ours
from peft_materialize.vllm.side_folder import config_for_vllm
from peft_materialize.vllm.target import warn_of_cast


def test_registering_imports_next_to_nothing():
    script = (
        "import sys; before = set(sys.modules); from peft_materialize.vllm.plugin import register; register();"
        "print(*set(sys.modules) - before)"
    )
    names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    ours = {
        name.removeprefix("peft_materialize") for name in names if name.split(".")[0] not in sys.stdlib_module_names
    }
    assert ours == {"", ".errors", ".version", ".vllm", ".vllm.plugin"}


@pytest.mark.parametrize(("folders", "words"), [([], "not installed"), (["vllm"], "lacks a hook")])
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
        (["swap", "--adapter=A"], "needs --url"),
        (["swap", "--url=127.0.0.1:8000", "--to-base"], "not the URL"),
        (["swap", "--url=file:///v1", "--to-base"], "not the URL"),
        (["swap", "--url=http://127.0.0.1:1/v1"], "exactly one"),
        (["swap", "--url=http://127.0.0.1:1/v1", "--adapter=A", "--trust-remote-code"], "unrecognized"),
    ],
)
def test_bad_flags(command, arguments, words):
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
    with pytest.raises(MaterializeError, match="first one's answers") if is_shared else nullcontext():
        refuse_shared_cache(command)


def test_servers_get_a_gpu_each_without_a_list_of_them(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    assert gpu_slots(2, for_servers=True) == [{"CUDA_VISIBLE_DEVICES": "0"}, {"CUDA_VISIBLE_DEVICES": "1"}]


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
    (trained.adapter / name).write_text(text)
    with pytest.raises(Forbidden, match="brings code"), confinement.guarding():
        open_for_vllm(confinement.options_for({"adapter": [str(trained.adapter)]}), Progress())
    (trained.base / name).write_text(text)
    with confinement.guarding():
        assert open_for_vllm(confinement.options_for({"adapter": [str(trained.adapter)]}), Progress()).key


def test_a_worker_refuses_a_checkpoint_that_changed_after_its_check(trained):
    order = order_for(open_for_vllm({"base": trained.base, "adapter": trained.adapter, "scale": 2}, Progress()))
    assert reopen(json.loads(json.dumps(order))).key == order["key"]
    trained.train(std=0.1)
    with pytest.raises(MaterializeError, match="changed after it was checked"):
        reopen(order)


def test_inputs_from_the_hub_are_reopened_without_it(hub):
    script = (
        "import json; from peft_materialize.serving.merges import *;"
        "print(json.dumps(order_for(open_for_vllm({'adapter': 'org/adapter'}, Warnings()))))"
    )
    order = json.loads(subprocess.check_output([sys.executable, "-c", script], env=os.environ | hub.env))
    assert order["labels"] == ["org/base", "org/adapter"]
    assert all(Path(path).is_relative_to(hub.home) for path in (order["options"]["base"], *order["options"]["adapter"]))
    assert reopen(order).key == order["key"]


@pytest.mark.parametrize(
    ("scale", "dtype", "warnings"), [(1e-4, "bfloat16", 1), (1, "bfloat16", 0), (1e-4, "float32", 0)]
)
def test_a_change_that_vllms_dtype_loses_gets_a_warning(trained, scale, dtype, warnings):
    options = {"base": trained.base, "adapter": trained.adapter, "dtype": "float32", "scale": scale}
    options["accept"] = "serving-cast"
    warn_of_cast(open_for_vllm(options, progress := Warnings()), dtype)
    assert len(progress.messages) == warnings


@pytest.mark.parametrize("factor", [1, 2])
def test_a_stored_head_is_untied_for_vllm_only_if_it_differs(case, factor):
    tied = case("llama_tied")
    edit_tensors(
        tied.base / "model.safetensors", lambda t: t | {"lm_head.weight": factor * t["model.embed_tokens.weight"]}
    )
    config = config_for_vllm(open_for_vllm({"base": tied.base}, Progress()).plan)
    assert side_object({"config.json": config}, "config.json")["tie_word_embeddings"] == (factor == 1)
