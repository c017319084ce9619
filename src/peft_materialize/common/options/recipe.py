"""The options of a merge, in four groups."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.findings import Policy

from .declaration import declared, option, parse_options, switch
from .parsers import (
    OneOf,
    Several,
    parse_amount,
    parse_code,
    parse_count,
    parse_device,
    parse_device_map,
    parse_input,
    parse_max_memory,
    parse_number,
    parse_path,
    parse_place,
    parse_regex,
    parse_shard_size,
    parse_text,
    parse_token,
)
from .places import Url

PathLike = str | os.PathLike[str]
Adapters = PathLike | Sequence[PathLike]


@dataclass(frozen=True)
class WhatToMerge:
    """The inputs, and the options that change the model."""

    base: str | None = option(
        None,
        parse_input,
        "a model folder, Hub id (name@revision) or URL; default: the one that the adapter names",
        label="Base",
    )
    adapter: tuple[str, ...] = option(
        (),
        Several(parse_input),
        "a checkpoint's folder, a bare weights file, a Hub id or a URL; repeat it to apply several in order",
        label="Adapter",
        in_swap=True,
        of_one_merge=True,
        for_adapters=True,
    )
    adapter_name: str | None = option(
        None,
        parse_text,
        "which of a checkpoint's named adapters, where the files do not say",
        "NAME",
        in_swap=True,
        of_one_merge=True,
        for_adapters=True,
    )
    model: str | None = option(
        None,
        parse_input,
        "in place of --adapter: a full fine-tune, as a transformers folder or as FSDP's or DeepSpeed's shards",
        "CHECKPOINT",
        in_swap=True,
        of_one_merge=True,
    )
    extra_weights: tuple[str, ...] = option(
        (),
        Several(parse_text),
        "merge this file's tensors too; repeatable. In a sweep, it is relative to each checkpoint",
        "FILE",
        in_swap=True,
        of_one_merge=True,
        for_adapters=True,
    )
    ignore_file: tuple[str, ...] = option(
        (),
        Several(parse_text, as_set=True),
        "these files of the checkpoint are no part of the model; repeatable",
        "GLOB",
        in_swap=True,
        of_one_merge=True,
    )
    tokenizer: str | None = option(
        None, parse_input, "take the tokenizer, chat template and processor from this folder, Hub id or URL", "DIR"
    )
    combine: str | None = option(
        None,
        OneOf(("mean", "ties", "dare")),
        "join the adapters' changes, each taken against the base, with --scale as their weights",
        in_swap=True,
        of_one_merge=True,
        for_adapters=True,
    )
    density: float | None = option(
        None,
        parse_amount,
        "the share of each change that ties and dare keep (0.5)",
        "D",
        in_swap=True,
        of_one_merge=True,
    )
    scale: tuple[float, ...] = option(
        (1.0,),
        Several(parse_number),
        "give base + S·(merged − base); once, or once per adapter",
        "S",
        label="Scale",
        in_swap=True,
        of_one_merge=True,
    )
    dtype: str = option(
        "auto",
        OneOf(("auto", "bfloat16", "float16", "float32")),
        "auto keeps each tensor's own",
        label="Dtype",
    )
    rounding: str = option(
        "auto",
        OneOf(("auto", "nearest", "stochastic")),
        "auto keeps a change that is smaller than the dtype's step, and rounds any other to nearest",
        label="Rounding",
        in_swap=True,
    )
    quantize: str = option(
        "none",
        OneOf(("none", "keep", "fp8")),
        "none writes floats; keep leaves a quantized base's unchanged layers as they are; fp8 writes FP8_DYNAMIC",
    )
    max_shard_size: int | None = option(
        None, parse_shard_size, "such as 5GB; default: 1/32 of the model, from 128MB to 5GB", "SIZE"
    )
    lora_alpha: float | None = option(
        None,
        parse_number,
        "required for a bare file",
        "A",
        in_swap=True,
        of_one_merge=True,
        for_adapters=True,
    )
    target_modules: tuple[str, ...] = option(
        (),
        Several(parse_text, commas=True, as_set=True),
        "merge only these modules, such as q_proj,v_proj",
        "NAMES",
        in_swap=True,
        of_one_merge=True,
        for_adapters=True,
    )
    ignore_keys: tuple[str, ...] = option(
        (), Several(parse_regex, as_set=True), "skip the adapter tensors that match", "REGEX"
    )
    base_quantization: str | None = option(
        None,
        OneOf(("nf4", "nf4-double", "fp4", "fp4-double", "int8", "none")),
        "how the trainer quantized the base on loading, as in QLoRA; default: what the checkpoint's files say",
        label="Base quantization",
        in_swap=True,
        for_adapters=True,
    )


@dataclass(frozen=True)
class WhereToWrite:
    """The destination."""

    output: Path | None = option(
        None, parse_place, "the folder to create, or a URL such as s3://bucket/out; default: the cache", "DIR"
    )
    push_to: str | None = option(None, parse_text, "upload to this Hub repo, a shard at a time", "REPO")
    public: bool = switch("make a new repo public", label="Make a new repo public")
    overwrite: bool = switch(
        "replace another merge of ours, and never anything else", label="Overwrite an earlier model"
    )
    dry_run: bool = switch("print the plan, and write nothing")


@dataclass(frozen=True)
class WhatToCheck:
    """Options that can refuse a merge or let it pass, and that never change it."""

    lora_r: int | None = option(
        None, parse_count, "checked against the shapes", "R", in_swap=True, of_one_merge=True, for_adapters=True
    )
    allow_partial: bool = switch(
        "accept an adapter that lacks targeted layers",
        label="Allow a partial adapter",
        recorded=True,
        in_swap=True,
        for_adapters=True,
    )
    min_delta_kept: float | None = option(
        None, parse_amount, "exit 1 if rounding keeps less of the change", "X", in_swap=True
    )
    strict: bool = switch("exit 1 on a doubt about the result too, and publish nothing", in_swap=True)
    accept: tuple[str, ...] = option(
        (),
        Several(parse_code, commas=True, as_set=True),
        "let the findings with this code pass; repeatable",
        "CODE",
        in_swap=True,
    )
    verify: bool = switch("compare logits with the trained model before publishing")
    tolerance: float = option(
        0.1, parse_amount, "the largest KL to the live model, as a share of the base's (0.1)", "X"
    )
    prompts: Path | None = option(None, parse_path, "prompts for the logit check, one on each line", "FILE")
    rehash: bool = switch("read every file again, and trust no remembered digest")

    @property
    def policy(self) -> Policy:
        """The gate that --strict and --accept describe."""
        return Policy(self.strict, self.accept)


@dataclass(frozen=True)
class HowToRun:
    """Options that choose the code and the hardware. They change at most the last bit of rare weights."""

    engine: str = option("auto", OneOf(("auto", "stream", "transformers")), "auto streams whatever can be streamed")
    device: str = option("cpu", parse_device, "where the stream engine computes", "cpu|cuda|mps|npu", recorded=True)
    device_map: str | None = option(
        None, parse_device_map, "accelerate's; implies --engine transformers", "MAP", for_adapters=True
    )
    max_memory: Mapping[str | int, int] | None = option(
        None, parse_max_memory, "accelerate's, such as cpu=4GB,0=20GB", "LIMITS", for_adapters=True
    )
    trust_remote_code: bool = switch("run the base's own model code", recorded=True)
    workers: int | None = option(None, parse_count, "threads; default: two for each core, up to 16", "N", recorded=True)


@dataclass(frozen=True)
class Access:
    """What may be read, and as whom. None of it has a flag."""

    # None: the usual HF_TOKEN or login. False: anonymous.
    token: str | bool | None = option(None, parse_token, None)
    # Every input is a Hub id, and nothing on this machine is looked at. For pages that strangers can reach.
    hub_only: bool = False


@dataclass(frozen=True)
class MergeOptions:
    """The options that change a merge's values or files. They are all that its planner is told, and are in its key.

    Give a new one a default: the key leaves out an option that is at its default, so stored keys stay valid.
    """

    scale: tuple[float, ...]
    dtype: str
    rounding: str
    max_shard_size: int | None
    lora_alpha: float | None
    target_modules: tuple[str, ...]
    ignore_keys: tuple[str, ...]
    combine: str | None = None
    density: float | None = None
    quantize: str = "none"
    base_quantization: str | None = None


@dataclass(frozen=True)
class Recipe(WhatToMerge, WhereToWrite, WhatToCheck, HowToRun, Access):
    """Every option of one merge, as the user gave it. Make one with `make_recipe`."""

    output_url: Url | None = None  # --output, where it is a bucket's. `output` is then None
    # Whether this is a row of a sweep. A checkpoint that equals the base is then step 0, and no mistake.
    in_sweep: bool = False

    def for_base(self, is_quantized: bool) -> "Recipe":
        """Settle `--rounding auto` for FP8 on a quantized base, where rounding to nearest would undo the training."""
        if self.rounding == "auto" and self.quantize == "fp8" and is_quantized:
            return replace(self, rounding="stochastic")
        return self

    def merge_options(self) -> MergeOptions:
        """Return the options that change values or files."""
        return MergeOptions(**{field.name: getattr(self, field.name) for field in fields(MergeOptions)})

    def recorded_options(self) -> dict[str, Any]:
        """Return the options that the manifest lists, as JSON holds them."""
        recorded = {}
        for field in fields(MergeOptions):
            if getattr(self, field.name) != field.default:
                recorded[field.name] = getattr(self, field.name)
        for name in FILE_CHOICES:
            if getattr(self, name):
                recorded[name] = getattr(self, name)
        for name, declaration in OPTIONS.items():
            if declaration.recorded:
                recorded[name] = getattr(self, name)
        return {name: list(value) if isinstance(value, tuple) else value for name, value in recorded.items()}


# These options choose among the input files. The key has the chosen files, and so needs no entry for the option.
FILE_CHOICES = ("adapter_name", "extra_weights", "ignore_file", "tokenizer")
OPTIONS = declared(Recipe)


def make_recipe(options: Mapping[str, Any]) -> Recipe:
    """Parse the options of a merge, and refuse those that contradict each other."""
    values = parse_options(OPTIONS, options)
    _settle_scale(values)
    _settle_density(values)
    _settle_engine(values)
    _settle_destination(values)
    unused = values.keys() & {"prompts", "tolerance"}
    if unused and not values.get("verify"):
        raise MaterializeError(f"--{min(unused)} only applies to the logit check", "add --verify")
    if values.get("lora_alpha") == 0:
        raise MaterializeError("--lora-alpha is 0, which would merge nothing", "give the alpha used in training")
    return Recipe(**values)


def _settle_scale(values: dict[str, Any]) -> None:
    """Give each adapter, or the full model, a scale of its own."""
    count = len(values.get("adapter", ())) or int("model" in values)
    if count == 0:
        raise MaterializeError("no adapter was given", "pass --adapter CHECKPOINT, or --model for a full fine-tune")
    scales = values.get("scale", (1.0,))
    if len(scales) not in (1, count):
        raise MaterializeError(
            f"--scale was given {len(scales)} times and --adapter {count}", "give it once, or once per adapter"
        )
    values["scale"] = scales if len(scales) == count else scales * count


def _settle_density(values: dict[str, Any]) -> None:
    if values.get("combine") in ("ties", "dare"):
        density = values.setdefault("density", 0.5)
        if not 0 < density <= 1:
            raise MaterializeError(f"--density: {density:g} is not valid", "give a share above 0, up to 1")
    elif "density" in values:
        raise MaterializeError("--density only applies to ties and dare", "add --combine ties or --combine dare")


def _settle_engine(values: dict[str, Any]) -> None:
    if "device_map" in values or "max_memory" in values:
        if values.get("engine") == "stream":
            raise MaterializeError(
                "--device-map and --max-memory belong to the transformers engine", "drop them, or drop --engine stream"
            )
        values["engine"] = "transformers"


def _settle_destination(values: dict[str, Any]) -> None:
    if "push_to" in values and "output" in values:
        raise MaterializeError("--push-to and --output are two destinations", "give one of them")
    if isinstance(values.get("output"), Url):
        values["output_url"] = values.pop("output")
    if values.get("public") and "push_to" not in values:
        raise MaterializeError("--public only applies to an upload", "add --push-to REPO")
