"""ms-swift. With a LoRA it saves no tokenizer and no config: what it changed in them is in args.json alone."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import LocalFile
from peft_materialize.common.files.text import CONFIG_LIMIT, decode
from peft_materialize.common.findings import finding
from peft_materialize.common.locations.location import LocalFolder, Subfolder

from .format import Config, Prompt, RunFacts, TrainerFormat

_ARGUMENTS = "args.json"
_STRETCHING = ("linear", "dynamic", "yarn")  # the kinds of RoPE that need a factor


def _arguments(folder: Subfolder) -> Config | None:
    """None if there are none of ms-swift's. A damaged file is then named as one that was not used."""
    if _ARGUMENTS in folder.files:
        file = folder.open(_ARGUMENTS)
        with suppress(MaterializeError):
            arguments = file.read_object()
            if arguments.keys() & {"swift_version", "tuner_type", "train_type", "new_special_tokens", "rope_scaling"}:
                return arguments
    return None


def _text_of(path: str, folder: Subfolder) -> str | None:
    """An argument that ends in .txt names a file. Only a checkpoint on this machine may name one outside itself."""
    with suppress(OSError, ValueError, MaterializeError):
        if (name := path.rpartition("/")[2]) in folder.files:
            file = folder.open(name)
        elif isinstance(folder.location, LocalFolder):
            file = LocalFile(Path(path).absolute())
        else:
            return None
        return decode(file.read(0, min(file.size, CONFIG_LIMIT)), file.label)
    return None


def _tokens(stated: Any, folder: Subfolder) -> list[str] | None:
    """None if they cannot be known."""
    entries, tokens = [stated] if isinstance(stated, str) else stated, []
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        return None
    for entry in entries:
        if not entry.endswith(".txt"):
            tokens.append(entry)
        elif (text := _text_of(entry, folder)) is not None:
            tokens += text.split()
        else:
            return None
    return tokens


def _rope(stated: Any, length: Any) -> Config | None:
    """None if it cannot be known. It may still lack its factor, which takes the base's config."""
    if isinstance(stated, str):
        with suppress(ValueError):
            stated = {"type": stated} if stated in _STRETCHING else json.loads(stated)
    if not isinstance(stated, dict):
        return None
    return stated if type(length) is int or not _lacks_factor(stated) else None


def _lacks_factor(rope: Config) -> bool:
    return rope.get("rope_type", rope.get("type")) in _STRETCHING and "factor" not in rope


def with_rope_factor(rope: Config, length: int | None, base: Config) -> Config:
    """The least whole factor that stretches the original context to `length`. `base` is the language model's config."""
    if not length or not _lacks_factor(rope):
        return rope
    own, key = base.get("rope_parameters") or {}, "original_max_position_embeddings"
    original = rope.get(key) or own.get(key) or int(base.get("max_position_embeddings", length) // own.get("factor", 1))
    return rope | {key: original, "factor": max(float(math.ceil(length / original)), 1.0)}


def read_run(folder: Subfolder, facts: RunFacts) -> Iterator[str]:
    if (arguments := _arguments(folder)) is None:
        return
    yield _ARGUMENTS
    label, length = f"{folder.label}/{_ARGUMENTS}", arguments.get("max_model_len")
    if (tokens := _tokens(stated := arguments.get("new_special_tokens") or [], folder)) is not None:
        facts.added_tokens = tokens
    else:
        message = f"{label}: new_special_tokens is {stated!r:.300}, which cannot be read, and was not added"
        facts.findings.append(finding("arguments-lost", message, "copy that file into the checkpoint"))
    if (stated := arguments.get("rope_scaling")) and (rope := _rope(stated, length)):
        facts.text_changes["rope_scaling"] = rope
        facts.text_changes |= {"max_position_embeddings": length} if type(length) is int else {}
    elif stated:
        message = f"{label}: rope_scaling is {stated!r:.80}, with no factor or max_model_len, and was not carried over"
        facts.findings.append(finding("arguments-lost", message))
    if arguments.get("problem_type"):
        facts.text_changes["problem_type"] = arguments["problem_type"]
    if isinstance(revision := arguments.get("model_revision"), str) and revision != "master":  # ModelScope's main
        facts.base_revision = revision
    if method := arguments.get("quant_method"):
        bits = {f"load_in_{arguments.get('quant_bits')}bit": True} if method == "bnb" else {}
        own = {name: value for name, value in arguments.items() if name.startswith("bnb_4bit_")}
        facts.quantization = {"quant_method": "bitsandbytes" if method == "bnb" else method} | bits | own


def read_prompt(folder: Subfolder) -> Prompt | None:
    """It formats samples with a template of its own, and never changes the tokenizer's."""
    arguments = _arguments(folder)
    if arguments is None or arguments.get("use_chat_template") is False:
        return None
    system, template, usual = arguments.get("system"), arguments.get("template"), arguments.get("model_meta")
    not_served = None
    if isinstance(system, str) and system.endswith(".txt"):
        system, not_served = (text, None) if (text := _text_of(system, folder)) else (None, f"the prompt in {system}")
    if system == "":
        not_served = "an empty system prompt, which turns off the template's own"
    if prefix := arguments.get("response_prefix"):
        not_served = f"the response prefix {prefix!r:.80}"
    if template and isinstance(usual, str) and "template=" in usual and repr(template) not in usual:
        not_served = f"the template {template}, which is not the model's own"
    is_chat = bool(template) and arguments.get("task_type") in (None, "causal_lm")
    return Prompt(f"{folder.label}/{_ARGUMENTS}", system if isinstance(system, str) else None, not_served, is_chat)


FORMAT = TrainerFormat(
    harmless=(r"(additional_config|configuration|ckpt_state)\.json",),
    fields=("lorap_lr_ratio", "lorap_emb_lr", "lora_dtype"),
    read_run=read_run,
    read_prompt=read_prompt,
)
