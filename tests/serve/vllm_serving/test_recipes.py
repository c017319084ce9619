"""The lm-eval recipes of configs/, with real lm-eval and real vLLM, on a model whose prompts begin with a BOS."""

import json
import shlex
import subprocess

import pytest
import transformers
import yaml
from support.runs import codes
from support.serving import SIZES, serving
from support.tiny_models import VOCAB, save_base
from support.vllm_env import ROOT, vllm_bin, vllm_environ
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from peft_materialize.serve.client import Client

pytestmark = pytest.mark.slow
LONG_PROMPT = 2100  # tokens, which is more than lm-eval keeps by default
TEMPLATE = "<bos> {% for m in messages %}<turn> {{ m.content }} {% endfor %}<turn>"


def save_tokenizer(folder):
    words = ["<unk>", "<bos>", "<eos>", "<turn>", *(f"t{number}" for number in range(4, VOCAB))]
    inner = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inner.add_special_tokens(words[:4])
    inner.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 1)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<bos>", eos_token="<eos>", chat_template=TEMPLATE
    ).save_pretrained(folder)


def write_tasks(folder):
    folder.mkdir()
    questions = ["t5 t6", " ".join(["t7"] * LONG_PROMPT)]
    (folder / "data.jsonl").write_text("".join(json.dumps({"q": text, "label": 0}) + "\n" for text in questions))
    shared = dict(
        dataset_path="json", dataset_kwargs={"data_files": {"test": str(folder / "data.jsonl")}}, test_split="test",
        doc_to_text="q",
    )  # fmt: skip
    tasks = {
        "say": dict(
            output_type="generate_until", doc_to_target="t8", metric_list=[{"metric": "exact_match"}],
            generation_kwargs={"until": ["."], "max_gen_toks": 2},
        ),
        "choose": dict(
            output_type="multiple_choice", doc_to_target="label", doc_to_choice=[" t8", " t9"],
            metric_list=[{"metric": "acc"}],
        ),
    }  # fmt: skip
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps(shared | task | {"task": name}))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    vllm_bin()
    root = tmp_path_factory.mktemp("recipes")
    save_tokenizer(save_base("llama", root / "base", max_position_embeddings=4096, **SIZES))
    write_tasks(root / "tasks")
    options = dict(max_model_len=4096, max_num_batched_tokens=4096)
    with serving(root, "--base", root / "base", options=options) as started:
        yield started


def traffic_of(server, recipe, tasks, edits):
    """Run the recipe's command on these tasks, and return what the server counted."""
    client = Client(server.url)
    before = client.status()
    command = yaml.safe_load((ROOT / "configs" / recipe).read_text())["evaluations"]["lm-eval"]
    name = before.served.name
    files = ",".join(str(server.folder / "tasks" / f"{task}.yaml") for task in tasks)
    changes = {"{url}": server.url, "{model}": name, "{tokenizer}": name, "{results}": str(server.folder / "out")}
    changes |= {"gsm8k": files, "arc_challenge": files, "max_gen_toks=2048": "max_gen_toks=2"}
    for old, new in (changes | edits).items():
        command = command.replace(old, new)
    env = vllm_environ(HF_DATASETS_CACHE=server.folder / "datasets")
    done = subprocess.run([vllm_bin() / "lm_eval", *shlex.split(command)[1:]], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return client.status().traffic.since(before.traffic)


@pytest.mark.parametrize(
    "recipe, tasks, edits, prompts, expected",
    [
        ("lm-eval.yaml", ["say", "choose"], {}, 6, []),
        ("lm-eval-chat.yaml", ["say"], {}, 2, []),
        ("lm-eval-chat-choices.yaml", ["choose"], {}, 4, []),
        # A prompt that is cut from the left loses its BOS, which is how the cases above show that none was cut.
        ("lm-eval.yaml", ["say"], {",max_length=1000000": ""}, 2, ["bos-missing"]),
        ("lm-eval.yaml", ["choose"], {"--tasks": "--apply_chat_template --tasks"}, 4, ["bos-twice"]),
    ],
)
def test_each_recipe_sends_whole_prompts_with_one_bos(server, recipe, tasks, edits, prompts, expected):
    traffic = traffic_of(server, recipe, tasks, edits)
    assert (traffic.prompts, codes(traffic.findings())) == (prompts, expected)
    assert traffic.answers == 2 * ("say" in tasks)
    assert traffic.token_limit == (2 if traffic.cut_off else None)
