"""`blend`: two safetensors files, or two model folders, interpolated."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.contents import inline
from peft_materialize.common.files.digests import InputFile, LocalFile
from peft_materialize.common.files.text import json_bytes
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.location import LocalFolder, Subfolder
from peft_materialize.common.options.declaration import option
from peft_materialize.common.options.parsers import OneOf, parse_number
from peft_materialize.common.options.recipe import HowToRun, Recipe
from peft_materialize.common.progress import Progress
from peft_materialize.common.units import counted
from peft_materialize.formats.architecture.configs import with_dtype
from peft_materialize.formats.quantization import modelopt
from peft_materialize.formats.tensors.files import read_tensors
from peft_materialize.merge.compute.plan import Plan
from peft_materialize.merge.inputs.base import CONFIG, Base, open_base
from peft_materialize.merge.inputs.inventory import is_adapter_alone
from peft_materialize.merge.inputs.model_files import left_behind
from peft_materialize.merge.inputs.tokenizer import TOKENIZER
from peft_materialize.merge.manifest import BlendManifest, Manifest
from peft_materialize.merge.planning.audits.vocabulary import blended_tokenizers
from peft_materialize.merge.planning.operation import Operation

from .pair import Pair, line_up, with_prefix_of
from .plan import plan_blend

_MERGE_THEM = "To average two adapters, run materialize --base BASE --adapter A --adapter B --combine mean"


@dataclass(frozen=True)
class HowToBlend:
    """The options that only `blend` has."""

    alpha: float = option(0.5, parse_number, "0 is A and 1 is B (default 0.5)")
    method: str = option("lerp", OneOf(("lerp", "slerp")), "along a line, or along an arc")


@dataclass(frozen=True)
class BlendOptions:
    """The options that change a blend's values or files."""

    alpha: float
    method: str
    max_shard_size: int | None
    dtype: str = "auto"
    rounding: str = "auto"
    quantize: str = "none"


@dataclass(frozen=True, kw_only=True)
class BlendSpec:
    """Two model folders, or two lone files. Of the second folder, only the weights and the config count."""

    models: Mapping[str, Base | Mapping[str, InputFile]] = inline()  # "model A" and "model B"
    options: BlendOptions
    how: HowToRun = field(default_factory=HowToRun)


class Blend(Operation):
    """The interpolation between two models. The output has the first one's side files."""

    spec: BlendSpec
    _pair: Pair

    def __init__(self, a: Path, b: Path, how: HowToBlend, recipe: Recipe, progress: Progress) -> None:
        _check_inputs(a, b)
        self.labels = [str(a), str(b)]
        self._folders = [open_base(LocalFolder(path)) for path in (a, b) if path.is_dir()]
        first: Base | None
        models: dict[str, Base | Mapping[str, InputFile]]
        if self._folders:
            first, second = self._folders
            settings = {name: file for name, file in second.side_files.items() if name in (CONFIG, modelopt.SIDE_FILE)}
            models = {"model A": first, "model B": dataclasses.replace(second, side_files=settings)}
        else:
            first = None
            models = {"model A": {"weights": LocalFile(a)}, "model B": {"weights": LocalFile(b)}}
        recipe = recipe.for_base(is_quantized=bool(first and first.quantization))
        options = BlendOptions(
            how.alpha, how.method, recipe.max_shard_size, recipe.dtype, recipe.rounding, recipe.quantize
        )
        super().__init__(BlendSpec(models=models, options=options), recipe, progress, first)

    def plan_floats(self) -> Plan:
        first, second = self.spec.models.values()
        if isinstance(first, Base) and isinstance(second, Base):
            self._pair = line_up(first, second)
            return _plan_folders(self._pair, first, self.spec.options)
        a, b = map(read_tensors, self.files)
        self._pair = Pair(a, with_prefix_of(a, b), {})
        return _plan_files(self._pair, self.spec.options)

    def input_findings(self) -> list[Finding]:
        if self.main_input is None:
            return []
        return left_behind(Subfolder(self.main_input.location), self.main_input.files)

    def evidence(self) -> Any:
        return [folder.side_files.get(TOKENIZER) for folder in self._folders[1:]]

    def audit_against_evidence(self) -> list[Finding]:
        if not self._folders or not self.spec.options.alpha:
            return []
        first, second = self._folders
        return list(blended_tokenizers(first.side_files, second.side_files))

    def why_older_merge_differs(self, stored: Manifest) -> str | None:
        if isinstance(stored, BlendManifest) and stored.only_in_b != self.describe().only_in_b:
            return "it did not match names with and without a prefix"
        return None

    def describe(self) -> BlendManifest:
        self.make_plan()
        options = self.spec.options
        return BlendManifest(
            a=self.labels[0],
            b=self.labels[1],
            alpha=options.alpha,
            method=options.method,
            rounding=options.rounding,
            max_shard_size=options.max_shard_size,
            only_in_a=sorted(self._pair.a.keys() - self._pair.b.keys()),
            only_in_b=sorted(self._pair.b.keys() - self._pair.a.keys()),
        )


def _check_inputs(a: Path, b: Path) -> None:
    for path in (a, b):
        if not path.exists():
            raise MaterializeError(f"{path}: no such file or folder", "check the path")
    if a.is_dir() != b.is_dir():
        raise MaterializeError(f"one of {a} and {b} is a file and one a folder", "give two of a kind")
    for path in (a, b):
        if is_adapter_alone(LocalFolder(path)):
            raise MaterializeError(f"{path} is an adapter, and averaging factors is not averaging models", _MERGE_THEM)


def _plan_tensors(pair: Pair, options: BlendOptions) -> Plan:
    return plan_blend(pair.a, pair.b, options.alpha, options.method == "slerp", options.dtype)


def _plan_files(pair: Pair, options: BlendOptions) -> Plan:
    plan = _plan_tensors(pair, options)
    has_factors = any(re.search(r"lora_[AaBb]\b", name) for name in pair.a.keys() & pair.b.keys())
    if options.alpha in (0, 1) or not has_factors:
        return plan
    message = "these are LoRA factors, and averaging factors is not averaging the models that they give"
    return dataclasses.replace(plan, findings=(*plan.findings, finding("blend-of-factors", message)))


def _plan_folders(pair: Pair, first: Base, options: BlendOptions) -> Plan:
    plan = _plan_tensors(pair, options)
    findings = list(plan.findings)
    only_in_b = sorted(pair.b.keys() - pair.a.keys())
    if only_in_b:
        message = f"A's config may not know {counted(len(only_in_b), 'tensor')} of B alone, from {only_in_b[0]}"
        findings.append(finding("blend-extras", message))
    side_files: dict[str, InputFile | bytes] = dict(first.side_files)
    config = pair.config if options.dtype == "auto" else with_dtype(pair.config, options.dtype)
    if config != first.stored_config:
        side_files[CONFIG] = json_bytes(config)
    return dataclasses.replace(plan, side_files=side_files, findings=tuple(findings))
