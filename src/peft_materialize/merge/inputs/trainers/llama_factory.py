"""LLaMA-Factory. Its web page leaves the run's arguments in the run's folder, and its command line leaves none.

Like TRL's older PPO, it keeps a value head outside the adapter.
"""

import functools
import math
import posixpath

from peft_materialize.common.findings import finding
from peft_materialize.common.locations.location import Subfolder
from peft_materialize.merge.inputs.roles import Role

from .trainer import Config, Prompt, RunFacts, Trainer, holds, image_limits, text_in, yaml_in

_ARGUMENTS = "training_args.yaml"
_VALUE_HEAD = r"value_head\.(safetensors|bin)"
_EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_NOT_REPEATABLE = ("mixture_of_depths", "image_do_pan_and_scan", "crop_to_patches")


def detect(folder: Subfolder) -> bool:
    """Other scripts write a training_args.yaml too, so its content must show whose it is."""
    return holds(folder, rf"{_VALUE_HEAD}|llamaboard_config\.yaml") or "finetuning_type" in text_in(folder, _ARGUMENTS)


def read(folder: Subfolder) -> RunFacts:
    label = f"{folder.label}/{_ARGUMENTS}"
    arguments = yaml_in(folder, _ARGUMENTS)
    if arguments is None:
        message = f"{label} is not valid YAML, so the run's arguments are unknown"
        return RunFacts(findings=(finding("arguments-lost", message, "restore the file, or pass --ignore-file"),))
    lost = [name for name in _NOT_REPEATABLE if arguments.get(name)]
    revision = arguments.get("model_revision")
    is_quantized = bool(arguments.get("quantization_bit"))
    by_unsloth = is_quantized and arguments.get("use_unsloth")  # it swaps the base for a 4-bit repo of its own
    return RunFacts(
        config_changes=functools.partial(_rope_changes, arguments) if arguments.get("rope_scaling") else None,
        quantization=_quantization(arguments) if is_quantized and not by_unsloth else None,
        quantization_proof=f"{label} has quantization_bit and use_unsloth" if by_unsloth else None,
        earlier_adapters=_merged_adapters(arguments, folder),
        base_revision=revision if isinstance(revision, str) and revision != "main" else None,
        prompt=_prompt(arguments, label),
        template_defaults={"enable_thinking": False} if _turned_thinking_off(arguments) else {},
        image_limits=image_limits(arguments.get("image_max_pixels"), arguments.get("image_min_pixels")),
        findings=tuple(finding("arguments-lost", f"{label} sets {name}, which cannot be repeated") for name in lost),
    )


def _rope_changes(arguments: Config, text: Config) -> Config:
    """It stretches RoPE by a whole factor, and only if the samples are longer than the base's context."""
    of_base = text.get("rope_parameters") or {}
    original = of_base.get(_ORIGINAL_LENGTH) or text.get("max_position_embeddings")
    length = arguments.get("cutoff_len", 2048)
    if not isinstance(original, int) or not isinstance(length, int) or length <= original:
        return {}
    kind = arguments["rope_scaling"]
    factor = math.ceil(length / original)
    rope = {"rope_type": kind, "factor": float(factor)}
    if kind != "linear":
        rope[_ORIGINAL_LENGTH] = original
    if kind == "llama3":
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return {"rope_scaling": rope, "max_position_embeddings": original * factor}


def _quantization(arguments: Config) -> Config:
    method = arguments.get("quantization_method", "bnb")
    if method not in ("bnb", "bitsandbytes"):
        return {"quant_method": method}
    return {
        "quant_method": "bitsandbytes",
        f"load_in_{arguments['quantization_bit']}bit": True,
        "bnb_4bit_quant_type": arguments.get("quantization_type", "nf4"),
        "bnb_4bit_use_double_quant": arguments.get("double_quantization", True),
    }


def _merged_adapters(arguments: Config, folder: Subfolder) -> tuple[str, ...]:
    """List the adapters that it merged into the base before training. It goes on training the last one otherwise."""
    paths = [path.strip() for path in str(arguments.get("adapter_name_or_path") or "").split(",") if path.strip()]
    cannot_merge = arguments.get("quantization_bit") or arguments.get("use_unsloth")
    cannot_merge = cannot_merge or "z3" in str(arguments.get("deepspeed"))
    if cannot_merge or not arguments.get("create_new_adapter"):
        paths = paths[:-1]
    # A relative path starts where it was started, which its relative output folder gives away.
    output = posixpath.normpath(str(arguments.get("output_dir")))
    if not folder.label.endswith(f"/{output}"):
        return tuple(paths)
    started_in = folder.label.removesuffix(output)
    return tuple(posixpath.join(started_in, path) for path in paths)


def _turned_thinking_off(arguments: Config) -> bool:
    return arguments.get("enable_thinking") is False and not str(arguments.get("template")).endswith("_nothink")


def _prompt(arguments: Config, label: str) -> Prompt | None:
    system = arguments.get("default_system")
    has_empty_thought = _turned_thinking_off(arguments) and str(arguments.get("template")).startswith("qwen3")
    if not isinstance(system, str) and not has_empty_thought:
        return None
    return Prompt(
        label,
        system=system if isinstance(system, str) else None,
        response_prefix=_EMPTY_THOUGHT if has_empty_thought else None,
    )


TRAINER = Trainer(
    "LLaMA-Factory",
    detect,
    read,
    files={
        _VALUE_HEAD: Role.VALUE_HEAD,
        r"training_args\.yaml": Role.RUN_SETTINGS,
        r"llamaboard_config\.yaml|running_log\.txt|trainer_log\.jsonl": Role.TRAINING_STATE,
    },
)
