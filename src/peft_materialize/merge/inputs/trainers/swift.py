"""ms-swift. With a LoRA it saves no tokenizer and no config: what it changed in them is in args.json alone."""

import functools
import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import LocalFile
from peft_materialize.common.files.text import CONFIG_LIMIT, decode
from peft_materialize.common.findings import finding
from peft_materialize.common.locations.location import LocalFolder, Subfolder
from peft_materialize.merge.inputs.roles import Role

from .trainer import Config, ImageLimits, Prompt, RunFacts, Trainer, image_limits, mapping

_ARGUMENTS = "args.json"
_OWN_KEYS = {"swift_version", "tuner_type", "train_type", "new_special_tokens", "rope_scaling"}
_STRETCHED_ROPES = ("linear", "dynamic", "yarn")  # the kinds of RoPE scaling that need a factor
_ORIGINAL_LENGTH = "original_max_position_embeddings"


def detect(folder: Subfolder) -> bool:
    return "additional_config.json" in folder.files or _arguments(folder) is not None


def read(folder: Subfolder) -> RunFacts:
    arguments = _arguments(folder)
    if arguments is None:
        return RunFacts()
    label = f"{folder.label}/{_ARGUMENTS}"
    findings = []

    stated_tokens = arguments.get("new_special_tokens") or []
    tokens = _tokens(stated_tokens, folder)
    if tokens is None:
        message = f"{label}: new_special_tokens is {stated_tokens!r:.300}, which cannot be read, and was not added"
        findings.append(finding("arguments-lost", message, "copy that file into the checkpoint"))

    changes = _rope_changes(arguments)
    if changes is None:
        stated_rope = arguments["rope_scaling"]
        message = (
            f"{label}: rope_scaling is {stated_rope!r:.80}, with no factor or max_model_len, and was not carried over"
        )
        findings.append(finding("arguments-lost", message))
        changes = {}
    if arguments.get("problem_type"):
        changes["problem_type"] = arguments["problem_type"]

    revision = arguments.get("model_revision")
    is_pinned = isinstance(revision, str) and revision != "master"  # ModelScope's name for the main branch
    return RunFacts(
        added_tokens=tuple(tokens or ()),
        config_changes=functools.partial(_with_rope_factor, changes) if changes else None,
        base_revision=revision if is_pinned else None,
        quantization=_quantization(arguments),
        prompt=_prompt(arguments, folder),
        template_defaults={"enable_thinking": False} if arguments.get("enable_thinking") is False else {},
        image_limits=_image_limits(arguments),
        findings=tuple(findings),
    )


def _arguments(folder: Subfolder) -> Config | None:
    """Return None if the folder has no arguments of ms-swift's. A damaged file is then named as an unknown one."""
    if _ARGUMENTS not in folder.files:
        return None
    file = folder.open(_ARGUMENTS)
    with suppress(MaterializeError):
        arguments = file.read_object()
        if arguments.keys() & _OWN_KEYS:
            return arguments
    return None


def _text_of(path: str, folder: Subfolder) -> str | None:
    """Read the file that an argument names. Only a checkpoint on this machine may name one outside itself."""
    name = path.rpartition("/")[2]
    with suppress(OSError, ValueError, MaterializeError):
        if name in folder.files:
            file = folder.open(name)
        elif isinstance(folder.location, LocalFolder):
            file = LocalFile(Path(path).absolute())
        else:
            return None
        return decode(file.read(0, min(file.size, CONFIG_LIMIT)), file.label)
    return None


def _tokens(stated: Any, folder: Subfolder) -> list[str] | None:
    """Return the added tokens, or None if they cannot be known. An entry that ends in .txt names a file of them."""
    entries = [stated] if isinstance(stated, str) else stated
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        return None
    tokens = []
    for entry in entries:
        if not entry.endswith(".txt"):
            tokens.append(entry)
            continue
        text = _text_of(entry, folder)
        if text is None:
            return None
        tokens += text.split()
    return tokens


def _rope_changes(arguments: Config) -> Config | None:
    """Return the config's fields that RoPE scaling set, or None if they cannot be known."""
    rope = arguments.get("rope_scaling")
    if not rope:
        return {}
    if isinstance(rope, str):
        with suppress(ValueError):
            rope = {"type": rope} if rope in _STRETCHED_ROPES else json.loads(rope)
    if not isinstance(rope, dict):
        return None
    length = arguments.get("max_model_len")
    if type(length) is int:
        return {"rope_scaling": rope, "max_position_embeddings": length}
    return None if _lacks_factor(rope) else {"rope_scaling": rope}


def _lacks_factor(rope: Config) -> bool:
    return rope.get("rope_type", rope.get("type")) in _STRETCHED_ROPES and "factor" not in rope


def _with_rope_factor(changes: Config, text: Config) -> Config:
    """Add the least whole factor that stretches the base's context to the run's. `text` is the base's config."""
    rope = changes.get("rope_scaling") or {}
    if not _lacks_factor(rope):
        return changes
    length = changes["max_position_embeddings"]
    of_base = text.get("rope_parameters") or {}
    original = rope.get(_ORIGINAL_LENGTH) or of_base.get(_ORIGINAL_LENGTH)
    if not original:
        original = int(text.get("max_position_embeddings", length) // of_base.get("factor", 1))
    factor = max(float(math.ceil(length / original)), 1.0)
    return changes | {"rope_scaling": rope | {_ORIGINAL_LENGTH: original, "factor": factor}}


def _quantization(arguments: Config) -> Config | None:
    method = arguments.get("quant_method")
    if not method:
        return None
    if method != "bnb":
        return {"quant_method": method}
    settings = {name: value for name, value in arguments.items() if name.startswith("bnb_4bit_")}
    settings["llm_int8_skip_modules"] = _unquantized_modules(arguments)
    return {"quant_method": "bitsandbytes", f"load_in_{arguments.get('quant_bits')}bit": True} | settings


def _unquantized_modules(arguments: Config) -> list[str] | None:
    """It leaves routers, vision towers and their projectors whole. Its arguments name them as Python prints them."""
    modules = []
    if "is_moe_model=True" in str(arguments.get("model_info")):
        modules += ["mlp.gate", "mlp.shared_expert_gate"]
    for listed in re.findall(r"\b(?:vision_tower|aligner)=\[(.*?)\]", str(arguments.get("model_meta"))):
        modules += re.findall(r"'([^']+)'", listed)
    return [*modules, "lm_head"] if modules else None


def _image_limits(arguments: Config) -> ImageLimits | None:
    """`model_kwargs` stands for the environment variables that Qwen's image code reads."""
    variables = {name.lower(): value for name, value in mapping(arguments.get("model_kwargs")).items()}
    return image_limits(
        arguments.get("max_pixels") or variables.get("max_pixels"),
        variables.get("min_pixels"),
        variables.get("image_max_token_num"),
        variables.get("image_min_token_num"),
    )


def _prompt(arguments: Config, folder: Subfolder) -> Prompt | None:
    """ms-swift formats samples with a template of its own, and never changes the tokenizer's."""
    if arguments.get("use_chat_template") is False:
        return None
    not_served = None
    system = arguments.get("system")
    if isinstance(system, str) and system.endswith(".txt"):
        path = system
        system = _text_of(path, folder) or None
        if system is None:
            not_served = f"the prompt in {path}"
    template = arguments.get("template")
    model_meta = arguments.get("model_meta")
    is_chat = bool(template) and arguments.get("task_type") in (None, "causal_lm")
    is_chatml = is_chat and template == "chatml"
    names_templates = isinstance(model_meta, str) and "template=" in model_meta
    if is_chatml:
        system = system or ""  # that template has no system prompt of its own
    elif template and names_templates and repr(template) not in str(model_meta):
        not_served = f"the template {template}, which is not the model's own"
    return Prompt(
        f"{folder.label}/{_ARGUMENTS}",
        system=system if isinstance(system, str) else None,
        response_prefix=str(arguments.get("response_prefix") or "") or None,
        is_chat=is_chat,
        is_chatml=is_chatml,
        not_served=not_served,
    )


TRAINER = Trainer(
    "ms-swift",
    detect,
    read,
    files={
        r"args\.json": Role.RUN_SETTINGS,
        r"vit\.safetensors": Role.EXTRA_WEIGHTS,  # its lora_llm tuner trains the vision tower whole
        r"(additional_config|configuration|ckpt_state)\.json": Role.TRAINING_STATE,
    },
    config_fields=("lorap_lr_ratio", "lorap_emb_lr", "lora_dtype"),
)
