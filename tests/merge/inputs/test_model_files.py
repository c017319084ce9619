"""Only what a loader reads travels with a model, and its card and licence. Only the first counts for its identity."""

import importlib
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers as tf
from support.cases import codes, edit_json, snapshot

from peft_materialize import MaterializeError, materialize, verify
from peft_materialize.common.locations.side_files import is_tokenizer_file

SECRETS = {
    "train.jsonl": '{"text": "hush"}',
    "wandb.env": "KEY=hush",
    "args.json": '{"swift_version": "3.9", "hub_token": "hush"}',
    "train.py": "TOKEN = 'hush'",
    "token": "hush",
    "word2vec.model": "hush",
    "license_key.txt": "hush",
    "tokenizer/notes.txt": "hush",
    "2024_results/config.json": "hush",
}


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def leaks(folder):
    return [path.name for path in Path(folder).rglob("*") if path.is_file() and b"hush" in path.read_bytes()]


@pytest.mark.parametrize("kind", ["adapter", "model"])
def test_logs_data_and_secrets_stay_behind_and_a_note_names_them(trained, kind):
    holder = trained.base
    if kind == "model":
        holder = trained.root / "tuned"
        trained.live_model.merge_and_unload().save_pretrained(holder)
    put(holder, SECRETS | {"README.md": "card", "LICENSE": "terms"})
    result = materialize(trained.base, **{kind: holder if kind == "model" else trained.adapter}, strict=True)
    assert leaks(result.path) == []
    assert [(result.path / name).read_text() for name in ("README.md", "LICENSE")] == ["card", "terms"]
    assert codes(result) == ["left-behind"]
    assert all(name in result.findings[0].message for name in SECRETS if "/" not in name)


def test_files_that_a_config_or_the_models_code_names_travel(trained):
    edit_json(trained.base / "config.json", auto_map={"AutoModel": "owner/repo--modeling_own.Own"}, filters="mel.json")
    code = """
from .configuration_own import OwnConfig
from . import (rotary,
    unused_name)
from .ops.fast import run
import os
token = kwargs.pop("token")
voices = os.path.join(folder, "assets", "voices.npz")
table = open(f"{folder}/table.txt")
legacy = "pytorch_model.bin"
"""
    needed = ["configuration_own.py", "rotary.py", "ops/fast.py", "assets/voices.npz", "table.txt", "mel.json"]
    put(trained.base, SECRETS | dict.fromkeys(needed, "{}") | {"modeling_own.py": code, "assets/photo.png": "hush"})
    put(trained.base, {"rotary.py": "from .deeper import more", "deeper.py": "", "pytorch_model.bin": "hush"})
    files = trained.merge(strict=True).manifest["files"]
    assert {*needed, "modeling_own.py", "deeper.py"} <= files.keys()
    assert leaks(trained.output) == []
    put(trained.base, {"deeper.py": "more = 1"})
    trained.refused("the base's deeper.py differs")


def test_each_file_of_transformers_tokenizers_is_known():
    sources = Path(importlib.import_module("transformers.models").__file__).parent.glob("*/tokenization_*.py")
    tables = [re.search(r"(?ms)^VOCAB_FILES_NAMES = \{(.*?)\}", path.read_text()) for path in sources]
    names = {name for table in tables if table for name in re.findall(r'"([\w-]+\.[\w.]+)"', table[1])}
    assert len(names) > 15
    assert [name for name in names if not is_tokenizer_file(name)] == []


@pytest.mark.parametrize("base_has_card", [True, False])
def test_the_user_may_rewrite_the_card(trained, command, base_has_card):
    if base_has_card:
        put(trained.base, {"README.md": "the base's"})
    trained.merge()
    put(trained.output, {"README.md": "mine"})
    put(trained.base, {"README.md": "the base's, revised", "slurm-1.out": "started"})
    (trained.base / "notes").symlink_to(trained.root / "gone")
    assert verify(trained.output, logits=True, strict=True)
    assert materialize(trained.base, trained.adapter, trained.output).cached

    (trained.output / "model.safetensors").unlink()
    assert not materialize(trained.base, trained.adapter, trained.output).cached
    assert (trained.output / "README.md").read_text() == "mine"
    assert verify(trained.output)

    trained.merge(scale=0.5)
    assert (trained.output / "README.md").read_text() == "the base's, revised"
    assert [path.read_text() for path in trained.output.glob("set-aside/*/README.md")] == ["mine"]


def test_a_folder_with_only_a_card_is_still_not_ours(trained):
    trained.output.mkdir()
    put(trained.output, {"README.md": "mine"})
    trained.refused("is not a merge", overwrite=True)


def test_a_dry_run_gives_each_file_one_role_and_a_reason(trained, command):
    checkpoint = shutil.copytree(trained.adapter, trained.root / "run" / "checkpoint-5")
    tf.AutoTokenizer.from_pretrained(trained.base, chat_template="trained").save_pretrained(checkpoint.parent)
    put(checkpoint, {"trainer_state.json": "{}", "optimizer.pt": "", "ref/adapter_config.json": "{}", "odd.json": "{}"})
    torch.save({"model.norm.weight": torch.ones(32)}, checkpoint / "fisher.pt")
    flags = ["--base", trained.base, "--adapter", checkpoint, "--ignore-file", "fisher.pt", "--dry-run"]
    before = snapshot(trained.root)
    files = json.loads(command(*flags, "--json")[1])["plan"]["files"]
    assert {file["name"]: file["role"] for file in files} == {
        "README.md": "unrelated",
        "adapter_config.json": "adapter config",
        "adapter_model.safetensors": "weights",
        "fisher.pt": "ignored",
        "odd.json": "unknown",
        "optimizer.pt": "training state",
        "trainer_state.json": "training state",
        "ref/": "other adapter",
        "../chat_template.jinja": "side file",
        "../tokenizer.json": "side file",
        "../tokenizer_config.json": "side file",
    }
    assert len(files) == 11 and all(file["reason"] for file in files)
    assert re.search(r"fisher\.pt +ignored +--ignore-file matches it", command(*flags)[1])
    assert snapshot(trained.root) == before


def test_a_trainers_rules_need_its_marker(trained):
    put(trained.adapter, {"data.pt": "no tensors"})
    trained.found("unused-files", "data.pt")
    put(trained.adapter, {"fsdp_config.json": "{}"})
    assert codes(trained.merge()) == []


def test_a_users_own_config_json_is_not_the_models(trained):
    put(trained.adapter, {"config.json": '{"max_position_embeddings": 7}'})
    trained.found("unused-files", "config.json")
    assert snapshot(trained.output)["config.json"] == snapshot(trained.base)["config.json"]


def test_two_trainers_that_disagree_are_refused(trained):
    shutil.copy(trained.base / "config.json", trained.adapter)
    edit_json(
        trained.adapter / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_8bit": True}
    )
    put(trained.adapter, {"args.json": '{"swift_version": "4", "quant_method": "bnb", "quant_bits": 4}'})
    with pytest.raises(MaterializeError, match=r"disagree on the run's quantization(?s:.*)--ignore-file"):
        trained.merge()
    assert trained.merge(ignore_file="args.json", strict=True).manifest["options"]["base_quantization"] == "int8"
