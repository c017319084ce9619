"""Small local tasks of each kind that lm-eval scores differently, and the command that runs them."""

import json
import random

from support.vllm_env import vllm_bin

THINGS = {"sky": "blue", "grass": "green", "snow": "white", "coal": "black", "blood": "red", "sun": "yellow"}


def write_tasks(folder, count=24):
    folder.mkdir()
    colours, draw = list(THINGS.values()), random.Random(0)
    rows = [
        dict(q=f"Question {number}. The {thing} is", a=f" {THINGS[thing]}", label=colours.index(THINGS[thing]))
        for number, thing in enumerate(draw.choices(list(THINGS), k=count))
    ]
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = dict(
        dataset_path="json", dataset_kwargs={"data_files": {"test": str(folder / "data.jsonl")}}, test_split="test"
    )
    choice = dict(
        output_type="multiple_choice", doc_to_target="label", doc_to_choice=colours, metric_list=[{"metric": "acc"}]
    )
    first_word = [{"function": "regex", "regex_pattern": r"(\w+)"}, {"function": "take_first"}]
    tasks = {
        "plain": choice | dict(doc_to_text="q"),
        "polite": choice | dict(doc_to_text="Please: {{q}}"),
        "likely": dict(
            output_type="loglikelihood", doc_to_text="q", doc_to_target="a", metric_list=[{"metric": "perplexity"}]
        ),
        "text": dict(output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="q"),
        "say": dict(
            output_type="generate_until",
            doc_to_text="q",
            doc_to_target="{{a.strip()}}",
            generation_kwargs={"until": ["."], "max_gen_toks": 2},
            metric_list=[{"metric": "exact_match"}],
            filter_list=[dict(name="word", filter=first_word), dict(name="whole", filter=first_word[1:])],
        ),
    }
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps(data | task | {"task": name}))
    group = dict(group="colours", task=["plain", "polite"], aggregate_metric_list=[{"metric": "acc"}])
    (folder / "colours.yaml").write_text(json.dumps(group))
    return [
        vllm_bin() / "lm_eval", "--model", "hf", "--model_args", "pretrained={model},max_length=128",
        "--device", "cpu", "--batch_size", "32", "--include_path", folder, "--tasks", "colours,likely,text,say",
        "--log_samples", "--output_path", "{results}",
    ]  # fmt: skip
