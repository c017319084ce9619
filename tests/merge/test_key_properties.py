"""The two properties that make a key worth trusting. Both are seeded, so a failure repeats."""

import dataclasses
import os
import random
import shutil
from collections import defaultdict

import pytest
import torch
import transformers as tf
from support.cases import edit_tensors, snapshot

from peft_materialize import MaterializeError, materialize
from peft_materialize.common.options.recipe import OPTIONS, Access, WhereToWrite

NOT_THE_MODEL = ("README.md", "LICENSE", "merge_manifest.json")


def model_in(folder):
    return {name: digest for name, digest in snapshot(folder).items() if name not in NOT_THE_MODEL}


def values_of_options(one):
    """For each option, values other than its default. The test fails for a new option until it is listed here."""
    other = shutil.copytree(one.adapter, one.root / "elsewhere" / "other")
    edit_tensors(other / "adapter_model.safetensors", lambda tensors: {k: 2 * v for k, v in tensors.items()})
    named = one.root / "elsewhere" / "checkpoint-1"
    shutil.copytree(one.adapter, named / "math"), shutil.copytree(other, named / "code")
    torch.save({"model.norm.weight": torch.full((32,), 2.0)}, one.root / "elsewhere" / "norm.pt")
    tf.AutoTokenizer.from_pretrained(one.base, chat_template="given").save_pretrained(one.root / "elsewhere" / "given")
    (one.adapter / "generation_config.json").write_text('{"temperature": 0.5, "do_sample": true}')
    (one.root / "elsewhere" / "prompts.txt").write_text("t1 t2 t3\n")
    return {
        "base": [{"base": shutil.copytree(one.base, one.root / "copy")}],
        "adapter": [{"adapter": other}, {"adapter": [one.adapter, other]}],
        "adapter_name": [{"adapter": named, "adapter_name": name} for name in ("math", "code")],
        "model": [{"adapter": None, "model": one.merge(scale=3).path}],
        "extra_weights": [{"extra_weights": one.root / "elsewhere" / "norm.pt"}],
        "ignore_file": [{"ignore_file": "generation_config.json"}, {"ignore_file": "*.log"}],
        "tokenizer": [{"tokenizer": one.root / "elsewhere" / "given"}],
        "combine": [{"adapter": [one.adapter, other], "combine": kind} for kind in ("mean", "ties", "dare")],
        "density": [{"adapter": [one.adapter, other], "combine": "ties", "density": 0.25}],
        "scale": [{"scale": 0.5}, {"scale": 0.01}],
        "dtype": [{"dtype": "float32"}, {"dtype": "float16"}],
        "rounding": [{"rounding": "nearest"}, {"rounding": "stochastic"}],
        "quantize": [{"quantize": "fp8"}],
        "max_shard_size": [{"max_shard_size": "8kB"}],
        "lora_alpha": [{"lora_alpha": 8}],
        "target_modules": [{"target_modules": "q_proj"}],
        "ignore_keys": [{"ignore_keys": r"layers\.0"}],
        "base_quantization": [{"base_quantization": "int8"}, {"base_quantization": "none"}],
        "lora_r": [{"lora_r": 4}],
        "allow_partial": [{"allow_partial": True}],
        "min_delta_kept": [{"min_delta_kept": 0.1}],
        "strict": [{"strict": True}],
        "accept": [{"accept": "applied-twice"}],
        "verify": [{"verify": True}],
        "tolerance": [{"verify": True, "tolerance": 0.5}],
        "prompts": [{"verify": True, "prompts": one.root / "elsewhere" / "prompts.txt"}],
        "rehash": [{"rehash": True}],
        "engine": [{"engine": "stream"}, {"engine": "transformers"}, {"engine": "transformers", "dtype": "float32"}],
        "device": [{"device": "cpu"}],
        "device_map": [{"device_map": "cpu"}],
        "max_memory": [{"max_memory": "cpu=1GB"}],
        "trust_remote_code": [{"trust_remote_code": True}],
        "workers": [{"workers": 1}, {"workers": 3}],
    }


def test_equal_keys_give_equal_bytes(trained):
    values = values_of_options(trained)
    destinations = {field.name for group in (WhereToWrite, Access) for field in dataclasses.fields(group)}
    assert values.keys() == OPTIONS.keys() - destinations
    singles = [flags for choices in values.values() for flags in choices]
    generator = random.Random(0)
    mixtures = [
        {name: value for flags in generator.sample(singles, 3) for name, value in flags.items()} for _ in range(50)
    ]
    models = defaultdict(list)
    for number, flags in enumerate([{}, *singles, *mixtures]):
        inputs = {"base": trained.base, "adapter": trained.adapter, "accept": "applied-twice"}
        try:
            result = materialize(**inputs | flags, output=trained.root / "outputs" / str(number))
        except MaterializeError:
            assert flags in mixtures  # a mixture may contradict itself
            continue
        models[result.manifest["key"]].append((flags, model_in(result.path)))
    for (first_flags, first), *others in models.values():
        for flags, model in others:
            assert model == first, (first_flags, flags)
    assert sum(len(same_key) > 1 for same_key in models.values()) >= 10
    assert len(models) >= 40


UNRELATED = [
    "slurm-7.out", "train.jsonl", "notes.md", "wandb.env", "run.sh", "train.py", "processing_data.py", "plot.png",
    ".DS_Store", "hparams.json", "results.json", "token", "data.csv", "word2vec.model", "scores.npy", "README.md",
    "LICENSE", "logs/train.log", "data/train.parquet", "2024_results/config.json", "tokenizer/notes.txt", "probe.pt",
]  # fmt: skip


@pytest.mark.parametrize("kind", ["adapter", "model"])
def test_an_unrelated_file_changes_nothing_and_never_travels(trained, kind):
    checkpoint = trained.root / "project" / "run" / "checkpoint-5"
    (trained.live_model if kind == "adapter" else trained.live_model.merge_and_unload()).save_pretrained(checkpoint)
    (checkpoint / "trainer_state.json").write_text("{}")
    folders = [trained.base, checkpoint, checkpoint.parent, checkpoint.parents[1], trained.root]
    expected = materialize(trained.base, **{kind: checkpoint}, output=trained.root / "outputs" / "first")
    generator = random.Random(kind)
    added = []
    for step in range(30):
        for _ in range(4):
            action = generator.choice(["add", "add", "touch", "remove"]) if added else "add"
            path = (
                generator.choice(folders) / generator.choice(UNRELATED) if action == "add" else generator.choice(added)
            )
            if action == "add":
                path.parent.mkdir(exist_ok=True)
                torch.save(
                    {"weight": torch.ones(2), "mark": "unrelated"}, path
                ) if path.suffix == ".pt" else path.write_text("unrelated")
                added = sorted({*added, path})
            elif action == "touch":
                os.utime(path, (generator.randrange(1 << 31),) * 2)
            else:
                path.unlink()
                added.remove(path)
        result = materialize(trained.base, **{kind: checkpoint}, output=trained.root / "outputs" / str(step))
        assert result.manifest["key"] == expected.manifest["key"], added
        assert model_in(result.path) == model_in(expected.path), added
        assert materialize(trained.base, **{kind: checkpoint}, output=expected.path).cached
