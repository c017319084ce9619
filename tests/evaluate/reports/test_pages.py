import csv
import json
import math
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support.cases import PROGRAM, lora
from support.runs import Run, answers, store_rows
from support.vllm_env import vllm_bin, vllm_environ

from peft_materialize import sweep

HOSTILE = '=<img src=x onerror="document.title=1">'


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def open_report(browser, command, folder, page, *more):
    assert command("report", folder, *more, "--output", page)[:2] == (0, f"{page}\n")
    browser.get(page.as_uri())
    assert not texts(browser, "img, script, link, iframe, [src], [href]")
    browser.execute_script("document.querySelectorAll('details').forEach(e => e.open = true)")
    for width in (1200, 390):
        size = dict(width=width, height=1800, deviceScaleFactor=1, mobile=False)
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
        browser.save_screenshot(page.with_suffix(f".{width}.png"))


@pytest.mark.slow
def test_a_merges_page(case, command, browser):
    one = case("qwen3_moe").train(lora(target_modules=["q_proj", "lm_head"], target_parameters=["experts.down_proj"]))
    one.adapter = one.adapter.rename(one.root / HOSTILE)
    manifest = one.merge(scale=1e-4, rounding="nearest").manifest
    open_report(browser, command, one.output, one.root / "merge.html")
    assert {str(one.adapter), manifest["key"]} <= set(texts(browser, ".facts td"))
    assert "[rounding-loss]" in texts(browser, ".warning")[0]
    assert texts(browser, ".heat th[scope=row]") == ["lm_head", "mlp.experts.*.down_proj", "self_attn.q_proj"] * 2
    kept = manifest["tensors"]["model.layers.1.self_attn.q_proj.weight"]["delta_kept"]
    assert texts(browser, ".heat td")[-1] == f"{100 * kept:.0f}"


@pytest.mark.slow
def test_a_sweeps_page_and_csv(trained, command, browser):
    run = Run(trained).save(10, 20, 40)
    scores = {"base": 0.3, "checkpoint-10": 0.5, "checkpoint-20": 0.6, "checkpoint-40": 0.4}
    metrics = json.dumps({name: {HOSTILE: score, "loss": score} for name, score in scores.items()})
    script = "import json, sys; json.dump(json.loads(sys.argv[1])[sys.argv[2]], open(sys.argv[3], 'w'))"
    run.command = [sys.executable, "-c", script, metrics, "{name}", "{results}/metrics.json"]
    command(*run.arguments("--include-base", "--higher-is-better", HOSTILE))
    open_report(browser, command, run.results, trained.root / "sweep.html")
    assert texts(browser, ".sources td")[0] == str(trained.base)
    assert texts(browser, "section h2") == [HOSTILE, "loss"] and len(texts(browser, "line.base, circle.best")) == 4
    assert [note.split()[0] for note in texts(browser, ".verdict")] == ["checkpoint-20", "checkpoint-40"]
    assert f"'{HOSTILE}" in next(csv.reader((run.results / "sweep.csv").read_text().splitlines()))


def test_only_an_earlier_report_is_replaced(trained, command):
    page = trained.root / "page.html"
    assert [command("report", trained.merge().path, "--output", page)[0] for _ in range(2)] == [0, 0]
    page.write_text("mine")
    assert command("report", trained.output, "--output", page)[0] == 2 and page.read_text() == "mine"
    assert "neither a merge nor" in command("report", trained.base, "--output", trained.root / "other.html")[2]


@pytest.mark.slow
def test_a_page_of_several_sweeps_shows_noise_gaps_losses_and_changed_answers(warm, command, browser):
    run = Run(warm)
    for step in (100, 200, 300, 400):
        history = [{"step": at, "loss": 2 * 0.99**at + 0.4} for at in range(10, step + 1, 10)]
        run.finish(step, log_history=[*history, {"step": 100, "eval_loss": 1.3}, {"step": step, "train_loss": 9}])

    def scores(right, kl):
        files = answers(right, prompt=HOSTILE + "x" * 200, target="yes")
        for line in files["samples.jsonl"]:
            line["output"] = "yes" if line["acc"] else "no"
        return files | {"metrics.json": {"kl": kl, "length": 7}}

    rights = {100: range(520), 200: range(3, 603), 400: range(9, 604)}  # checkpoint-300's command fails
    run.leaving({f"checkpoint-{step}": scores(right, 0.12345 + step / 1e8) for step, right in rights.items()})
    run.leaving({"base": scores(range(500), 0.123455)})
    command(*run.arguments("--include-base"))
    first, run.results = run.results, warm.root / "tiny"
    run.leaving({f"checkpoint-{step}": scores(range(450 + step // 10), 0.12346) for step in rights})
    command(*run.arguments("--scale", "1e-4", "--rounding", "nearest", "--steps", "100,200,400"))
    shutil.rmtree(run.folder)
    open_report(browser, command, first, warm.root / "sweep.html", run.results)
    verdicts = texts(browser, ".metric .verdict")
    assert verdicts[0].startswith("results--checkpoint-200 is best (0.6 ± 0.015; higher is better), tied with")
    assert "It beats the base" in verdicts[0] and "lower is better" in verdicts[1] and "No best" in verdicts[2]
    acc = ".metric:first-child "
    assert len(texts(browser, acc + ".band")) == len(texts(browser, acc + "polyline")) == 3
    assert texts(browser, acc + ".gap") == ["results--checkpoint-300: failed"]
    assert [name.strip() for name in texts(browser, acc + ".legend span")] == ["results", "tiny"]
    assert [line.split(" from")[0] for line in texts(browser, acc + "summary")] == [
        "103 of 1000 answers got better",
        "3 of 1000 answers got worse",
    ]
    assert texts(browser, "text.base")[0] == "results--base"
    assert texts(browser, ".worse dd")[:5] == ["0", HOSTILE + "x" * 200, "yes", "yes 1", "no 0"]
    assert texts(browser, ".loss h2") == ["The trainer's loss", "The trainer's eval_loss"]
    assert any("tiny--checkpoint-100" in one and "[rounding-loss]" in one for one in texts(browser, ".warning"))
    assert {"0.123451", "0.123452", "0.123454"} <= {cell.split()[0] for cell in texts(browser, ".scores td")}


@pytest.mark.slow
def test_the_page_leads_with_the_pick_and_keeps_scores_in_view_with_57_subtasks(tmp_path, command, browser):
    def row(gain, kept):
        tasks = {f"mmlu_subject_{number}": {"acc,none": 0.5} for number in range(57)}
        group = {"results": tasks | {"mmlu": {"acc,none": 0.5}}, "group_subtasks": {"mmlu": list(tasks)}}
        lines = [{"id": n, "prompt": f"q{n}", "new_acc": n < 30 + gain, "old_acc": n < kept} for n in range(100)]
        return {"results.json": group, "samples.jsonl": lines}

    rows = {"base": row(0, 90), **{f"checkpoint-{step}": row(40 + (step == 17), 89) for step in range(1, 18)}}
    results = store_rows(tmp_path / "results", rows | {"checkpoint-18": row(60, 70)})
    open_report(browser, command, results, tmp_path / "pick.html", "--target", "new_acc", "--guard", "old_acc")
    assert texts(browser, "h1") == ["Ship checkpoint-17"]
    assert texts(browser, ".scores .mark") == ["tied"] * 16 + ["pick", "excluded"]
    assert texts(browser, ".broken summary") == ["old_acc: it made 1 of 100 answers worse"]
    assert len(texts(browser, ".others .metric")) == 57
    assert texts(browser, ".scores th div")[:2] == ["new_acc", "old_acc"]
    assert browser.find_element("css selector", ".more").is_displayed()
    assert texts(browser, ".metric .verdict")[0].startswith("checkpoint-17 is best of those that no guard excluded")
    for section in ("body > .charts > .metric:nth-child(1) ", "body > .charts > .metric:nth-child(2) "):
        assert [title.split(":")[0] for title in texts(browser, section + "circle.pick")] == ["checkpoint-17"]
        assert [title.split(":")[0] for title in texts(browser, section + "circle.excluded")] == ["checkpoint-18"]
        assert all(line.endswith("to checkpoint-17") for line in texts(browser, section + "summary"))
    assert browser.execute_script("return document.querySelector('.scores td').getBoundingClientRect().right") < 390


@pytest.mark.slow
def test_a_races_lines_end_where_their_rows_were_dropped(warm, command, browser):
    def score(job):
        step = int(job.name.partition("-")[2] or 0)
        return [{"id": n, "acc": (n * 37 + step * 11) % 100 < 40 + 4 * step} for n in job.items or range(400)]

    run = Run(warm).save(*range(1, 7))
    sweep(warm.base, run.folder, run.results, score, race=0.5, target="acc")
    open_report(browser, command, run.results, warm.root / "race.html")
    assert len(texts(browser, ".race polyline")) == 6
    ends = browser.execute_script("return [...document.querySelectorAll('.race .dropped')].map(e => e.textContent)")
    counts = [mark.split()[-2] for mark in texts(browser, ".scores .dropped")]
    assert [end.split()[-2] for end in ends] == counts != []
    assert texts(browser, ".race h2") == ["The race on acc"]
    assert "checkpoint-6 (pick)" in [name.strip() for name in texts(browser, ".race .legend span")]


def page_of(tmp_path, command, browser, rows, *flags, **fields):
    open_report(browser, command, store_rows(tmp_path / "results", rows, **fields), tmp_path / "page.html", *flags)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--target", "acc"]])
def test_the_page_says_to_keep_a_base_that_is_better(tmp_path, command, browser, flags):
    rows = {"base": answers(range(710)), **{f"checkpoint-{n}": answers(range(330 + n)) for n in (1, 2, 3)}}
    page_of(tmp_path, command, browser, rows, *flags)
    assert texts(browser, "h1") == ["Keep the base"]


@pytest.mark.slow
def test_every_tie_is_marked_with_two_metrics_and_no_target(tmp_path, command, browser):
    rows = {f"checkpoint-{n}": answers(range(n, 500 + n), f1=1) for n in range(16)}
    page_of(tmp_path, command, browser, rows)
    assert texts(browser, ".scores td .mark") == ["best"] * 2 + ["tied"] * 30


@pytest.mark.slow
def test_samples_that_the_pick_failed_on_count_as_worse(tmp_path, command, browser):
    failing = answers(range(300), 400)
    failing["samples.jsonl"][:40] = [{"id": n, "error": "timeout"} for n in range(40)]
    page_of(tmp_path, command, browser, {"base": answers(range(100), 400), "checkpoint-1": failing}, "--target", "acc")
    assert texts(browser, ".worse summary")[0].startswith("40 of 400 answers got worse")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--target", "acc"]])
def test_all_subtasks_that_broke_come_before_those_that_gained(tmp_path, command, browser, flags):
    broken = [f"task{number}_acc" for number in range(48, 57)]

    def row(gain, loss):
        tasks = {f"task{number}_acc": 50 + gain for number in range(48)} | dict.fromkeys(broken, 50 - loss)
        tasks["acc"] = 50 + gain
        return {"samples.jsonl": [{"id": n} | {name: n < ones for name, ones in tasks.items()} for n in range(100)]}

    page_of(tmp_path, command, browser, {"base": row(0, 0), "checkpoint-1": row(30, 20)}, *flags)
    shown = texts(browser, ".decision > .wide .gains td:first-child")
    assert shown == flags[1:] + broken
    assert len(texts(browser, ".broken")) == 9


@pytest.mark.slow
def test_a_loss_that_turns_nan_is_marked(tmp_path, command, browser):
    history = [{"step": step, "loss": 1 / step if step < 701 else math.nan} for step in range(1, 1000)]
    (checkpoint := tmp_path / "run" / "checkpoint-1").mkdir(parents=True)
    (checkpoint / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    page_of(tmp_path, command, browser, {"checkpoint-1": answers(range(5))})
    assert texts(browser, ".loss .gap") == ["NaN or infinite from step 701"]


@pytest.mark.slow
def test_the_page_names_the_harness_the_date_and_the_command_without_its_secrets(tmp_path, command, browser):
    logs = Path(__file__).parents[2] / "support" / "harness_logs" / "lm-eval"
    words = ["lm_eval", "--model_args", "model={model},api_key=hunter22"]
    results = store_rows(tmp_path / "results", {name: logs / name for name in ("base", "tuned")}, command=words)
    open_report(browser, command, results, tmp_path / "page.html")
    assert (
        texts(browser, ".sources td")[0] == "lm-eval 0.4.13, 2026-01-01lm_eval --model_args model={model},api_key=***"
    )


@contextmanager
def answering(skill):
    """A completions server on loopback. `skill[model][task]` is the percentage of that task that it gets right."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            task, number = "".join(request["prompt"]).split()[-2:]
            is_right = int(number) * 37 % 100 < skill[request["model"]][task]
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"index": 0, "text": "yes" if is_right else "no"}]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1/completions"
        server.shutdown()


def write_group(folder, sizes):
    folder.mkdir()
    for task, size in sizes.items():
        lines = [json.dumps({"q": f"Question {task} {number}", "a": "yes"}) + "\n" for number in range(size)]
        (folder / f"{task}.jsonl").write_text("".join(lines))
        config = dict(
            task=task, dataset_path="json", dataset_kwargs={"data_files": {"test": str(folder / f"{task}.jsonl")}},
            test_split="test", output_type="generate_until", doc_to_text="q", doc_to_target="a",
            generation_kwargs={"until": ["."]}, metric_list=[{"metric": "exact_match"}],
        )  # fmt: skip
        (folder / f"{task}.yaml").write_text(json.dumps(config))
    group = dict(group="quiz", task=list(sizes), aggregate_metric_list=[{"metric": "exact_match"}])
    (folder / "quiz.yaml").write_text(json.dumps(group))
    return folder


@pytest.mark.slow
def test_the_page_of_a_raced_group_in_real_lm_eval(trained, command, browser):
    skill = {"base": (20, 80), "checkpoint-1": (30, 80), "checkpoint-2": (90, 40), "checkpoint-3": (45, 60)}
    run = Run(trained).save(1, 2, 3)
    tasks = write_group(trained.root / "tasks", {"large": 200, "small": 50})
    with answering({name: dict(zip(("large", "small"), own, strict=True)) for name, own in skill.items()}) as url:
        run.command = [
            vllm_bin() / "lm_eval", "--model", "local-completions", "--include_path", tasks, "--tasks", "quiz",
            "--model_args", f"base_url={url},model={{name}},tokenizer_backend=none", "--output_path", "{results}",
        ]  # fmt: skip
        env = vllm_environ(HF_DATASETS_CACHE=trained.root / "datasets", NO_PROXY="127.0.0.1")
        done = subprocess.run([*PROGRAM, *run.arguments("--race", "--target", "quiz")], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    open_report(browser, command, run.results, trained.root / "group.html")
    assert texts(browser, "h1") == ["Ship checkpoint-2"]
    assert texts(browser, ".decision > .wide .gains td:first-child")[:2] == ["quiz/exact_match", "small/exact_match"]
    broken = sum(40 <= number * 37 % 100 < 80 for number in range(50))
    assert texts(browser, ".broken summary")[0] == f"quiz/exact_match: it made {broken} of 250 answers worse"
    assert texts(browser, ".broken dd")[1].startswith("Question small")
    assert len(texts(browser, ".race polyline")) == 3
    assert all(mark.endswith(" items") for mark in texts(browser, ".scores .dropped") or [""])
    assert texts(browser, ".sources td")[1].startswith("lm-eval 0.")
