"""One real server on a tiny Llama, which all these tests share. Fresh starts on merged folders are the judge."""

import json
import shutil
import socket
import urllib.parse
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from peft import get_peft_model
from support.cases import edit_json, edit_tensors, lora, read_json, snapshot
from support.runs import until
from support.serving import SIZES, TOKENS, asking, assert_follows, in_vllm, job, log_probabilities, seen, serving
from support.smol import load
from support.tiny_models import save_adapter, save_base
from support.vllm_env import vllm_bin

from peft_materialize import materialize, verify
from peft_materialize.trainer import RecordCallback

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("llama")]
SWAP, KEY = "/v1/materialize/swap", "a-secret"
TARGETS = {"qv": ["q_proj", "v_proj"], "mlp": ["up_proj", "down_proj"], "all": "all-linear", "embed": ["embed_tokens"]}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    vllm_bin()
    root = tmp_path_factory.mktemp("served")
    base, folder = save_base("llama", root / "base", attention_bias=True, **SIZES), root / "run"
    live = {name: save_adapter(load(base), lora(target_modules=to), folder / name, 0.1) for name, to in TARGETS.items()}
    merges = {name: dict(adapter=folder / name) for name in TARGETS}
    merges["two"] = dict(adapter=[folder / "qv", folder / "mlp"], scale=[0.5, 2])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MATERIALIZE_CACHE", str(root / "reference-cache"))
        merged = {name: materialize(base, output=root / name, **options) for name, options in merges.items()}
        starts = in_vllm(root, job(base), *(job(result.path) for result in merged.values()))
    fresh = {name: scores for name, [scores] in zip(["base", *merged], starts, strict=True)}
    assert len({str(scores) for scores in fresh.values()}) == len(fresh)
    return SimpleNamespace(root=root, base=base, folder=folder, live=live, merges=merges, merged=merged, fresh=fresh)


@pytest.fixture(scope="module")
def started(run):
    flags = ["--base", run.base, "--adapter", run.folder / "all", "--allow-adapters", run.folder]
    with serving(run.root, *flags, api_key=KEY) as server:
        server.at_start = server.status(), server.scores()
        yield server


@pytest.fixture
def server(started, run, monkeypatch):
    """It holds the adapter qv."""
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    started.swap(adapter=run.folder / "qv")
    return started


@pytest.fixture
def copy(run, request):
    """A copy of the adapter mlp, in the allowed folder."""
    folder = shutil.copytree(run.folder / "mlp", run.folder / "copy")
    yield folder
    shutil.rmtree(folder)


def assert_refused(server, run, body, status, words, **headers):
    before = server.status()
    code, answer, _ = server.send(SWAP, body, **headers)
    assert code == status and words in answer["error"] and answer["hint"], answer
    assert server.status() == before and server.scores() == run.fresh["qv"]


def codes(answer):
    return [one["code"] for one in answer["findings"]]


def test_it_starts_as_on_the_merged_folder(started, run):
    status, scores = started.at_start
    assert scores == run.fresh["all"]
    assert_follows(scores, log_probabilities(run.live["all"]), log_probabilities(load(run.base)))
    manifest = run.merged["all"].manifest
    assert status["key"] == started.started["key"] == manifest["key"] and status["delta_kept"] == manifest["delta_kept"]
    assert (status["base"], status["adapters"]) == (str(run.base), [str(run.folder / "all")])
    assert started.url.startswith("http://127.0.0.1:")
    assert started.ok("/v1/models")["data"][0]["id"] == str(run.base)


def test_each_swap_gives_exactly_a_fresh_start(server, run):
    for name in ("mlp", "qv", "embed", "all", "two", "base", "qv", "base"):
        answer = server.swap(**run.merges.get(name, {"to_base": True}))
        assert server.scores() == run.fresh[name], name
        assert answer == server.status()
        assert answer["adapters"] == [] if name == "base" else answer["key"] == run.merged[name].manifest["key"]


def test_a_whole_model_and_back(server, run, copy):
    whole = copy / "whole"
    load(run.merged["all"].path).bfloat16().save_pretrained(whole)
    answer = server.swap(model=whole)
    assert server.scores() == run.fresh["all"] and (answer["model"], answer["adapters"]) == (str(whole), [])
    server.swap(adapter="qv")
    assert server.scores() == run.fresh["qv"]
    edit_tensors(whole / "model.safetensors", lambda all: {k: v for k, v in all.items() if "1.mlp.up" not in k})
    assert_refused(server, run, {"model": whole}, 400, "has no weights for")


def test_several_adapters_can_be_combined(server, run):
    server.swap(adapter=["qv", "mlp"], scale=[1, 4], combine="mean")  # they share no layer
    assert server.scores() == run.fresh["two"]


def test_only_what_either_checkpoint_changes_is_reloaded(server, run):
    server.take_loaded()
    server.swap(to_base=True)
    assert {name.split(".")[3] for name in server.take_loaded()} == {"self_attn"}
    server.swap(to_base=True)
    assert server.take_loaded() == []


def test_no_weights_are_written(server, run):
    server.swap(adapter=run.folder / "all")
    files = [path for name in ("cache", "temporary") for path in (run.root / name).rglob("*") if path.is_file()]
    assert files and not [path for path in files if path.suffix in (".safetensors", ".bin")]
    assert sum(path.stat().st_size for path in files) < (run.base / "model.safetensors").stat().st_size / 10


def test_the_command_swaps_and_prints_the_key(server, run, command, monkeypatch):
    monkeypatch.chdir(run.root)
    code, out, _ = command(
        "swap", "--url", server.url, "--adapter=run/qv", "--adapter=mlp/../run/mlp", "--scale=.5", "--scale=2"
    )
    assert (code, out.strip()) == (0, run.merged["two"].manifest["key"])
    code, out, _ = command("swap", "--url", server.url, "--to-base", "--json")
    assert code == 0 and json.loads(out) == server.status() and server.scores() == run.fresh["base"]
    faint = ["swap", "--url", server.url, "--adapter=run/qv", "--rounding=nearest"]
    code, out, _ = command(*faint, "--scale=1e-5", "--json")
    assert (code, codes(json.loads(out))) == (0, ["rounding-loss"])
    code, _, errors = command(*faint, "--scale=2e-5", "--min-delta-kept=.9")
    assert code == 1 and "below --min-delta-kept" in errors
    monkeypatch.delenv("VLLM_API_KEY")
    code, _, errors = command("swap", "--url", server.url, "--to-base")
    assert code == 2 and "needs an API key" in errors


@pytest.fixture
def untrained(copy):
    edit_tensors(copy / "adapter_model.safetensors", lambda tensors: {name: 0 * one for name, one in tensors.items()})
    return copy


def test_a_wrong_merge_is_refused_with_its_findings(server, run, untrained, command):
    code, out, _ = command("swap", "--url", server.url, "--adapter", untrained, "--json")
    assert (code, codes(json.loads(out))) == (1, ["changes-nothing"])
    assert server.scores() == run.fresh["qv"]


def test_an_accepted_finding_stands_in_the_status_and_needs_the_flag_again(server, untrained, command):
    swap = ["swap", "--url", server.url, "--adapter", untrained]
    assert command(*swap, "--accept", "changes-nothing")[0] == 0
    assert [(one["code"], one["accepted"]) for one in server.status()["findings"]] == [("changes-nothing", True)]
    assert command(*swap)[0] == 1


def test_each_merge_has_a_name_of_its_own(server, run):
    first, second = server.status()["name"], server.swap(adapter="mlp")["name"]

    def status_for(name):
        return server.send("/v1/completions", {"model": name, "prompt": [1, 2], "max_tokens": 1})[0]

    assert [status_for(name) for name in (first, second, str(run.base))] == [404, 200, 200]
    assert [model["id"] for model in server.ok("/v1/models")["data"]] == [str(run.base), second]
    assert (
        tf.AutoTokenizer.from_pretrained(second).get_vocab() == tf.AutoTokenizer.from_pretrained(run.base).get_vocab()
    )
    assert server.swap(adapter="qv")["name"] == first


def test_requests_in_flight_finish_on_the_old_weights_and_later_ones_wait(server, run):
    """The request has more prompts than vLLM runs at once, so some are still queued when the swap comes."""
    prompts = [TOKENS[start : start + 8] for start in range(10)]

    def ask():
        _, answer, headers = server.send("/v1/completions", dict(prompt=TOKENS, max_tokens=1, echo=True, logprobs=0))
        return headers["x-materialize-key"], answer["choices"][0]["logprobs"]["token_logprobs"][1:-1]

    with ThreadPoolExecutor() as pool:
        slow = pool.submit(server.complete, prompt=prompts, max_tokens=120, return_token_ids=True, temperature=1)
        until(
            lambda: (
                "} 4.0" in "".join(line for line in server.ok("/metrics").splitlines() if "requests_running" in line)
            )
        )
        swapped, answers = pool.submit(server.swap, adapter=run.folder / "all"), []
        while not swapped.done():
            answers.append(pool.submit(ask))
            wait([swapped], timeout=0.3)
        answers.append(pool.submit(ask))
    for prompt, choice in zip(prompts, slow.result(), strict=True):
        old, new = (log_probabilities(run.live[name], prompt + choice["token_ids"])[-20:] for name in ("qv", "all"))
        assert_follows({"prompt": choice["logprobs"]["token_logprobs"][-20:]}, old, new)
    exact = {run.merged[name].manifest["key"]: torch.tensor(run.fresh[name]["prompt"]) for name in ("qv", "all")}
    for key, scores in (answer.result() for answer in answers):
        assert_follows({"prompt": scores}, exact[key], next(other for name, other in exact.items() if name != key))
    assert answers[-1].result()[0] == swapped.result()["key"]


def test_swaps_at_once_take_turns(server, run):
    names = ["mlp", "all", "embed", "qv"] * 2
    with ThreadPoolExecutor(len(names)) as pool:
        answers = list(pool.map(lambda name: server.swap(adapter=run.folder / name), names))
    assert [answer["key"] for answer in answers] == [run.merged[name].manifest["key"] for name in names]
    [last] = server.status()["adapters"]
    assert server.scores() == run.fresh[last.rpartition("/")[2]]


def test_a_client_that_stalls_does_not_hold_up_a_swap(server, run):
    address = urllib.parse.urlsplit(server.url)
    with socket.create_connection((address.hostname, address.port)) as stalled:
        stalled.sendall(b"POST /tokenize HTTP/1.1\r\nHost: here\r\nContent-Length: 100\r\n\r\n{")
        server.swap(adapter=run.folder / "mlp")
    assert server.scores() == run.fresh["mlp"]


@pytest.mark.parametrize(
    ("fault", "count", "kind", "words"),
    [
        ("read", 1, "failed", "Input/output"),
        ("memory", 1, "failed", "OutOfMemoryError"),
        ("drop", 2, "restart_needed", "did not arrive"),  # with the changed tensors alone, and then with all
    ],
)
def test_the_last_good_model_comes_back_after_a_failure_midway(server, run, fault, count, kind, words):
    before = server.status()
    server.plan_faults(count, kind=fault)
    _, answer, _ = server.send(SWAP, {"adapter": run.folder / "all"})
    assert answer["kind"] == kind
    assert "holds the last model again" in answer["error"]
    assert words in answer["error"]
    assert server.status() == before
    assert server.scores() == run.fresh["qv"]
    server.swap(adapter=run.folder / "all")
    assert server.scores() == run.fresh["all"]


def test_a_part_that_does_not_land_alone_is_sent_with_the_rest(server, run):
    server.plan_faults(1, kind="drop")
    server.swap(to_base=True)
    assert server.scores() == run.fresh["base"]


def with_nan(folder):
    edit_tensors(folder / "adapter_model.safetensors", lambda tensors: tensors[max(tensors)].fill_(torch.nan))


def with_token(folder):
    tokenizer = tf.AutoTokenizer.from_pretrained(folder.parents[1] / "base")
    tokenizer.add_tokens(["new"])
    tokenizer.save_pretrained(folder)


def with_file(name, text):
    return lambda folder: (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (with_nan, "NaN"),
        (with_token, "its vocabulary"),
        (with_file("chat_template.jinja", "other"), "its chat template"),
        (with_file("generation_config.json", '{"eos_token_id": [2, 7]}'), "the end tokens"),
        (with_file("generation_config.json", '{"eos_token_id": 2, "temperature": 0.3}'), "temperature"),
        (with_file("adapter_model.safetensors", "cut"), "cut short"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(server, run, copy, change, words):
    change(copy)
    assert_refused(server, run, {"adapter": copy}, 400, words)


def test_files_that_mean_the_same_are_no_reason_to_refuse(server, run, copy):
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        (copy / name).write_text(json.dumps(read_json(run.base / name), indent=1))
    edit_json(copy / "generation_config.json", pad_token_id=2, eos_token_id=[2])
    server.swap(adapter="copy")
    assert server.scores() == run.fresh["mlp"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"adapter": "qv", "trust_remote_code": True}, "cannot set trust_remote_code"),
        ({"adapter": "qv", "output": "written"}, "cannot set output"),
        ({"adapter": "qv", "push-to": "org/repo"}, "cannot set push_to"),
        ({"adapter": "qv", "base_model": "org/repo"}, "cannot set base"),
        ({"adapter": "org/repo"}, "run/org/repo: no such file"),
        ({"adapter": "qv", "to_base": True}, "exactly one"),
        ({"adapter": []}, "exactly one"),
        ({"to_base": True, "scale": 2}, "does not apply"),
        ({"adapter": "qv", "scale": "much"}, "not valid"),
        ({"adapter": {"a": 1}}, "not valid"),
        ({"adapter": "x" * 5000}, "no such file"),
        ({"adaptor": "qv"}, "unknown option"),
        (b"[1", "not valid JSON"),
        (b" " * 1_100_000, "over 1 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused(server, run, body, words):
    before = snapshot(run.folder)
    assert_refused(server, run, body, 400, words)
    assert snapshot(run.folder) == before


def test_only_files_below_the_allowed_folder_are_read(server, run, copy):
    outside = shutil.copytree(run.folder / "mlp", run.root / "run-beside")
    (copy / "link").symlink_to(outside)
    for path in (outside, "../run-beside", copy / "link", run.root / "absent", [run.folder / "qv", outside]):
        assert_refused(server, run, {"adapter": path}, 403, "outside")
    for name in ("adapter_model.safetensors", "adapter_config.json"):
        (copy / name).unlink()
        (copy / name).symlink_to(outside / name)
        assert_refused(server, run, {"adapter": copy}, 403, name)
        (copy / name).unlink()
        (copy / name).symlink_to(run.folder / "mlp" / name)
    server.swap(adapter=copy)
    assert server.scores() == run.fresh["mlp"]


def test_the_routes_need_the_api_key_and_no_web_page_can_swap(server, run):
    for path, body in ((SWAP, {"to_base": True}), ("/v1/materialize", None)):
        assert server.send(path, body, Authorization="Bearer wrong")[0] == 401
    for origin in ("http://page.invalid", "null", server.url.removesuffix("/v1")):
        assert_refused(server, run, {"to_base": True}, 403, "web page", Origin=origin)
    assert server.send("/collective_rpc", {"method": "reload_weights"})[0] == 404  # dev mode is off


@pytest.fixture
def sweep(server, run, command, tmp_path):
    """sweep(*flags) runs over the adapters qv, mlp and all, and gives the exit code, the rows and stderr."""
    for step, name in enumerate(("qv", "mlp", "all"), 1):
        folder = shutil.copytree(run.folder / name, run.folder / "sweep" / f"checkpoint-{step}")
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "max_steps": 3}))

    def start(*flags):
        places = ["--checkpoints", run.folder / "sweep", "--results", tmp_path / "results"]
        code, out, errors = command("sweep", "--json", "--url", server.url, *places, *flags, "--", *asking(tmp_path))
        return code, json.loads(out)["checkpoints"], errors

    yield start
    shutil.rmtree(run.folder / "sweep")


@pytest.mark.parametrize("flags", [[], ["--watch"], ["--verify"]], ids=str)
def test_a_sweep_uses_a_running_server(sweep, run, tmp_path, cache, flags):
    code, rows, errors = sweep("--include-base", *flags)
    assert code == 0 and "warning" not in errors, errors
    assert len({row["metrics"]["score"] for row in rows}) == 4
    for row, name in zip(rows[1:], ("qv", "mlp", "all"), strict=True):
        manifest = run.merged[name].manifest
        assert seen(tmp_path)[row["name"]]["served"]["key"] == row["key"] == manifest["key"]
        assert row["delta_kept"] == manifest["delta_kept"] and bool(row["verified"]) == ("--verify" in flags)
    assert not list(cache.rglob("*.safetensors"))
    assert sweep("--include-base", *flags)[2].count("done earlier") == 4


def test_a_score_never_belongs_to_another_checkpoint(sweep, tmp_path):
    (tmp_path / "swap-checkpoint-1").touch()  # away and back again
    code, rows, _ = sweep("--steps=1,2")
    assert (code, [row["status"] for row in rows]) == (1, ["failed", "ok"])
    assert "swapped or restarted during" in rows[0]["error"]
    assert not rows[0]["metrics"]


def test_a_command_must_ask_the_server_unless_it_did_under_that_name(sweep, tmp_path):
    flags = ["--last", "--scale=0.75"]  # a merge that no other test has asked about
    (lazy := tmp_path / "lazy-checkpoint-3").touch()
    code, [row], _ = sweep(*flags)
    assert (code, row["status"]) == (1, "failed")
    assert "[no-requests]" in row["error"]
    lazy.unlink()
    assert sweep(*flags)[0] == 0
    lazy.touch()
    shutil.rmtree(tmp_path / "results")
    assert sweep(*flags)[0] == 0


def test_a_server_with_other_merge_flags_is_told_apart_from_another_base(sweep):
    code, [row], _ = sweep("--dtype", "float32", "--last")
    assert code == 1
    assert "expects: its --dtype is auto, and the sweep's is float32\n" in row["error"]


def test_verify_compares_the_server_with_the_live_model(server, run, command):
    found = verify(run.merged["qv"].path, url=server.url)
    assert found.server["conclusive"] and found.server["reference"] == "peft" and found.server["kl_ratio"] < 0.01
    code, _, errors = command("verify", run.merged["mlp"].path, "--url", server.url)
    assert code == 1 and "does not serve the model" in errors and f"+ {run.folder / 'qv'}" in errors
    server.swap(to_base=True)
    assert command("verify", run.merged["qv"].path, "--url", server.url)[0] == 1


def test_a_change_below_the_noise_of_16_bits_is_no_alarm(server, run, command, tmp_path):
    faint = materialize(run.base, run.folder / "qv", tmp_path / "faint", scale=1e-3, dtype="float32").path
    server.swap(adapter="qv", scale=1e-3, rounding="nearest")
    code, out, errors = command("verify", faint, "--url", server.url)
    assert code == 0 and "inconclusive: the server's KL" in out and "proves nothing" in errors
    assert command("verify", faint, "--url", server.url, "--strict")[0] == 1


@pytest.fixture
def record(run, copy):
    """Of a checkpoint that Trainer saved in the allowed folder."""
    data = [dict(input_ids=TOKENS[seed : seed + 40], labels=TOKENS[seed : seed + 40]) for seed in range(8)]
    tf.Trainer(
        get_peft_model(load(run.base), lora(task_type="CAUSAL_LM")),
        tf.TrainingArguments(copy, max_steps=4, learning_rate=0.03, use_cpu=True, report_to=[], disable_tqdm=True),
        train_dataset=data,
        data_collator=tf.default_data_collator,
        processing_class=tf.AutoTokenizer.from_pretrained(run.base),
        callbacks=[RecordCallback()],
    ).train()
    return copy / "checkpoint-4" / "materialize_record.json"


def test_a_sweep_checks_the_server_against_the_trainers_record(server, record, command, tmp_path):
    def sweep(results):
        places = ["--checkpoints", record.parents[1], "--results", tmp_path / results, "--last"]
        return command("sweep", "--url", server.url, *places, "--", *asking(tmp_path))

    code, _, errors = sweep("as trained")
    assert code == 0, errors
    assert "warning" not in errors
    # As if vLLM ignored what the trainer computed with: the record now says that the adapter does nothing.
    edit_json(
        record, samples=[sample | {"on": sample["off"], "off": sample["on"]} for sample in read_json(record)["samples"]]
    )
    (tmp_path / "log").unlink()
    code, _, errors = sweep("otherwise")
    assert code == 1
    assert "[server-differs]" in errors
    assert not seen(tmp_path)


def test_from_the_trainer_to_the_server(server, run, record, command, tmp_path):
    """The tokenizer that Trainer saves, and another padding id, are no reason for a restart."""
    edit_json(record, config=read_json(record)["config"] | {"pad_token_id": 2})
    merged = materialize(run.base, record.parent, tmp_path / "merged")
    assert read_json(merged.path / "config.json")["pad_token_id"] == 2
    assert server.swap(adapter=record.parent)["key"] == merged.manifest["key"]
    code, out, _ = command("verify", merged.path, "--url", server.url, "--json")
    assert code == 0 and json.loads(out)["server"]["reference"] == "trainer" and json.loads(out)["server"]["conclusive"]

    server.swap(adapter="qv")
    stretched = dict(rope_type="linear", rope_theta=1e4, factor=2.0)
    edit_json(record, config=read_json(record)["config"] | {"rope_parameters": stretched})
    assert_refused(server, run, {"adapter": record.parent}, 400, "rope_parameters")
