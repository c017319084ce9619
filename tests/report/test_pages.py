import csv
import json
import sys

import pytest
from support.cases import lora
from support.runs import Run

HOSTILE = '=<img src=x onerror="document.title=1">'


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def open_report(browser, command, folder, page):
    assert command("report", folder, "--output", page)[:2] == (0, f"{page}\n")
    browser.get(page.as_uri())
    assert not texts(browser, "img, script, link, iframe, [src], [href]")
    browser.save_screenshot(page.with_suffix(".png"))


@pytest.mark.slow
def test_a_merges_page(case, command, browser):
    one = case("qwen3_moe").train(lora(target_modules=["q_proj", "lm_head"], target_parameters=["experts.down_proj"]))
    one.adapter = one.adapter.rename(one.root / HOSTILE)
    manifest = one.merge(scale=1e-4).manifest
    open_report(browser, command, one.output, one.root / "merge.html")
    assert {str(one.adapter), manifest["key"]} <= set(texts(browser, ".facts td"))
    assert "lost most of the change" in texts(browser, ".warning")[0]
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
    command(*run.arguments("--include-base"))
    open_report(browser, command, run.results, trained.root / "sweep.html")
    assert texts(browser, "section h2") == [HOSTILE, "loss"] and len(texts(browser, "line.base, circle.best")) == 4
    assert [note.split(",")[0] for note in texts(browser, "section .note")] == [
        "Best: checkpoint-20",
        "Best: checkpoint-40",
    ]
    assert f"'{HOSTILE}" in next(csv.reader((run.results / "sweep.csv").read_text().splitlines()))


def test_only_an_earlier_report_is_replaced(trained, command):
    page = trained.root / "page.html"
    assert [command("report", trained.merge().path, "--output", page)[0] for _ in range(2)] == [0, 0]
    page.write_text("mine")
    assert command("report", trained.output, "--output", page)[0] == 2 and page.read_text() == "mine"
    assert "neither a merge nor" in command("report", trained.base, "--output", trained.root / "other.html")[2]
