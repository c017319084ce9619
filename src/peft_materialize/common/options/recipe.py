"""The options of a merge, in four groups."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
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
# Stored keys call the default rounding "nearest". It keeps that name, so that stored merges and scores stay valid.
_ROUNDING_IN_KEY = {"auto": "nearest", "nearest": "always nearest", "stochastic": "stochastic"}


@dataclass(frozen=True)
class WhatToMerge:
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
    combine: str | None = option(
        None,
        OneOf(("mean", "ties", "dare")),
        "join the adapters' changes, each taken against the base, with --scale as their weights",
        key="if set",
        in_swap=True,
        of_one_merge=True,
        for_adapters=True,
    )
    density: float | None = option(
        None,
        parse_amount,
        "the share of each change that ties and dare keep (0.5)",
        "D",
        key="if set",
        in_swap=True,
        of_one_merge=True,
    )
    scale: tuple[float, ...] = option(
        (1.0,),
        Several(parse_number),
        "give base + S·(merged − base); once, or once per adapter",
        "S",
        key="always",
        label="Scale",
        in_swap=True,
        of_one_merge=True,
    )
    dtype: str = option(
        "auto",
        OneOf(("auto", "bfloat16", "float16", "float32")),
        "auto keeps each tensor's own",
        key="always",
        label="Dtype",
    )
    rounding: str = option(
        "auto",
        OneOf(("auto", "nearest", "stochastic")),
        "auto keeps a change that is smaller than the dtype's step, and rounds any other to nearest",
        key="always",
        label="Rounding",
        in_swap=True,
    )
    quantize: str = option(
        "none",
        OneOf(("none", "keep", "fp8")),
        "none writes floats; keep leaves a quantized base's unchanged layers as they are; fp8 writes FP8_DYNAMIC",
        key="if set",
    )
    max_shard_size: int | None = option(
        None, parse_shard_size, "such as 5GB; default: 1/32 of the model, from 128MB to 5GB", "SIZE", key="always"
    )
    lora_alpha: float | None = option(
        None,
        parse_number,
        "required for a bare file",
        "A",
        key="always",
        in_swap=True,
        of_one_merge=True,
        for_adapters=True,
    )
    target_modules: tuple[str, ...] = option(
        (),
        Several(parse_text, commas=True, as_set=True),
        "merge only these modules, such as q_proj,v_proj",
        "NAMES",
        key="always",
        in_swap=True,
        of_one_merge=True,
        for_adapters=True,
    )
    ignore_keys: tuple[str, ...] = option(
        (), Several(parse_regex, as_set=True), "skip the adapter tensors that match", "REGEX", key="always"
    )
    base_quantization: str | None = option(
        None,
        OneOf(("nf4", "nf4-double", "fp4", "fp4-double", "int8", "none")),
        "how the trainer quantized the base on loading, as in QLoRA; default: what the checkpoint's files say",
        key="if set",
        label="Base quantization",
        in_swap=True,
        for_adapters=True,
    )


@dataclass(frozen=True)
class WhereToWrite:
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
        return Policy(self.strict, self.accept)


@dataclass(frozen=True)
class HowToRun:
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
class Recipe(WhatToMerge, WhereToWrite, WhatToCheck, HowToRun, Access):
    output_url: Url | None = None  # --output, where it is a bucket's. `output` is then None
    # A row of a sweep: a checkpoint that equals the base is then step 0, and no mistake.
    in_sweep: bool = False

    def for_base(self, is_quantized: bool) -> "Recipe":
        """Rounding a quantized base to the nearest FP8 value would give the base back, without the training."""
        wants_noise = self.rounding == "auto" and self.quantize == "fp8" and is_quantized
        return replace(self, rounding="stochastic") if wants_noise else self

    def content_options(self) -> dict[str, Any]:
        """The options that change values or files, as the key has them."""
        return self._output_options() | {"rounding": _ROUNDING_IN_KEY[self.rounding]}

    def recorded_options(self) -> dict[str, Any]:
        return self._output_options() | {name: getattr(self, name) for name, one in OPTIONS.items() if one.recorded}

    def _output_options(self) -> dict[str, Any]:
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, one in OPTIONS.items()
            for value in [getattr(self, name)]
            if one.key == "always" or (one.key == "if set" and value != one.default)
        }


OPTIONS = declared(Recipe)


def make_recipe(options: Mapping[str, Any]) -> Recipe:
    values = parse_options(OPTIONS, options)
    if not (adapters := len(values.get("adapter", ())) or int("model" in values)):
        raise MaterializeError("no adapter was given", "pass --adapter CHECKPOINT, or --model for a full fine-tune")
    if values.get("combine") in ("ties", "dare"):
        if not 0 < values.setdefault("density", 0.5) <= 1:
            raise MaterializeError(f"--density: {values['density']:g} is not valid", "give a share above 0, up to 1")
    elif "density" in values:
        raise MaterializeError("--density only applies to ties and dare", "add --combine ties or --combine dare")
    scales = values.get("scale", (1.0,))
    if len(scales) not in (1, adapters):
        raise MaterializeError(
            f"--scale was given {len(scales)} times and --adapter {adapters}", "give it once, or once per adapter"
        )
    values["scale"] = scales if len(scales) == adapters else scales * adapters
    if "device_map" in values or "max_memory" in values:
        if values.get("engine") == "stream":
            raise MaterializeError(
                "--device-map and --max-memory belong to the transformers engine", "drop them, or drop --engine stream"
            )
        values["engine"] = "transformers"
    if "push_to" in values and "output" in values:
        raise MaterializeError("--push-to and --output are two destinations", "give one of them")
    if isinstance(values.get("output"), Url):
        values["output_url"] = values.pop("output")
    if values.get("public") and "push_to" not in values:
        raise MaterializeError("--public only applies to an upload", "add --push-to REPO")
    if not values.get("verify") and (unused := values.keys() & {"prompts", "tolerance"}):
        raise MaterializeError(f"--{min(unused)} only applies to the logit check", "add --verify")
    if values.get("lora_alpha") == 0:
        raise MaterializeError("--lora-alpha is 0, which would merge nothing", "give the alpha used in training")
    return Recipe(**values)
