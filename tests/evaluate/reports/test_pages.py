import csv
import json
import shutil
import sys

import pytest
from support.cases import lora
from support.runs import Run, answers, store_rows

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
    assert {"0.123451", "0.123452", "0.123454"} <= set(texts(browser, ".scores td"))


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
    assert texts(browser, ".scores .mark") == ["tied"] * 16 + ["best", "excluded"]
    assert texts(browser, ".broken summary") == ["old_acc: it made 1 of 100 answers worse"]
    assert len(texts(browser, ".others .metric")) == 57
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
