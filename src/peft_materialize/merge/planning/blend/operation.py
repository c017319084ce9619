"""Two safetensors files, or two model folders, interpolated."""

import dataclasses
import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import InputFile, LocalFile
from peft_materialize.common.files.hashing import digests
from peft_materialize.common.files.text import json_bytes
from peft_materialize.common.findings import finding
from peft_materialize.common.locations.location import LocalFolder
from peft_materialize.common.options.declaration import option
from peft_materialize.common.options.parsers import OneOf, parse_number
from peft_materialize.common.options.recipe import OPTIONS, Recipe
from peft_materialize.common.progress import Progress
from peft_materialize.common.units import counted
from peft_materialize.formats.architecture.configs import with_dtype
from peft_materialize.formats.tensors.files import read_tensors
from peft_materialize.merge.compute.plan import Plan
from peft_materialize.merge.inputs.base import CONFIG, open_base
from peft_materialize.merge.inputs.inventory import is_adapter_alone
from peft_materialize.merge.inputs.tokenizer import TOKENIZER
from peft_materialize.merge.manifest import BlendManifest, Manifest
from peft_materialize.merge.migrations import is_first_release
from peft_materialize.merge.planning.audits.vocabulary import blended_tokenizers
from peft_materialize.merge.planning.operation import Operation

from .pair import Pair, line_up, with_prefix_of
from .plan import plan_blend

_MERGE_THEM = "To average two adapters, run materialize --base BASE --adapter A --adapter B --combine mean"


@dataclass(frozen=True)
class HowToBlend:
    alpha: float = option(0.5, parse_number, "0 is A and 1 is B (default 0.5)")
    method: str = option("lerp", OneOf(("lerp", "slerp")), "along a line, or along an arc")


class Blend(Operation):
    def __init__(self, a: Path, b: Path, how: HowToBlend, recipe: Recipe, progress: Progress) -> None:
        if absent := [path for path in (a, b) if not path.exists()]:
            raise MaterializeError(f"{absent[0]}: no such file or folder", "check the path")
        if a.is_dir() != b.is_dir():
            raise MaterializeError(f"one of {a} and {b} is a file and one a folder", "give two of a kind")
        if adapters := [path for path in (a, b) if is_adapter_alone(LocalFolder(path))]:
            raise MaterializeError(
                f"{adapters[0]} is an adapter, and averaging factors is not averaging models", _MERGE_THEM
            )
        self._how, self.labels = how, [str(a), str(b)]
        self._models = [open_base(LocalFolder(path)) for path in (a, b) if path.is_dir()]
        super().__init__(recipe, progress, self._models[0] if self._models else None)
        self._used: list[dict[str, InputFile]]
        if self._models:
            first, second = self._models
            self._used = [first.files, second.weights_files | second.index | {CONFIG: second.side_files[CONFIG]}]
        else:
            self._used = [{"weights": LocalFile(path)} for path in (a, b)]
        self.files = [file for files in self._used for file in files.values()]

    @property
    def contents(self) -> dict[str, Any]:
        options = dataclasses.asdict(self._how) | {"max_shard_size": self.recipe.max_shard_size}
        for name in ("dtype", "rounding", "quantize"):
            if (value := getattr(self.recipe, name)) != OPTIONS[name].default:
                options[name] = value
        return {"model A": digests(self._used[0]), "model B": digests(self._used[1]), "options": options}

    @functools.cached_property
    def _pair(self) -> Pair:
        if self._models:
            return line_up(*self._models)
        a, b = map(read_tensors, self.files)
        return Pair(a, with_prefix_of(a, b), {})

    @functools.cached_property
    def float_plan(self) -> Plan:
        a, b, config = self._pair
        plan = plan_blend(a, b, self._how.alpha, self._how.method == "slerp", self.recipe.dtype)
        if not self._models:
            if self._how.alpha in (0, 1) or not any(re.search(r"lora_[AaBb]\b", name) for name in a.keys() & b.keys()):
                return plan
            message = "these are LoRA factors, and averaging factors is not averaging the models that they give"
            return dataclasses.replace(plan, findings=(*plan.findings, finding("blend-of-factors", message)))
        first, second = self._models
        findings = [
            *plan.findings,
            *(blended_tokenizers(first.side_files, second.side_files) if self._how.alpha else ()),
        ]
        if extra := sorted(b.keys() - a.keys()):
            message = f"A's config may not know {counted(len(extra), 'tensor')} of B alone, from {extra[0]}"
            findings.append(finding("blend-extras", message))
        config = config if self.recipe.dtype == "auto" else with_dtype(config, self.recipe.dtype)
        changed = {} if config == first.stored_config else {CONFIG: json_bytes(config)}
        return dataclasses.replace(plan, side_files=first.side_files | changed, findings=tuple(findings))

    def unkeyed_facts(self) -> Any:
        return [file.hash() for model in self._models[1:] if (file := model.side_files.get(TOKENIZER))]

    def corrects(self, existing: Manifest) -> bool:
        """The first release did not match names with and without a prefix."""
        if super().corrects(existing):
            return True
        is_old = is_first_release(existing) and existing.contents == self.contents
        return is_old and isinstance(existing, BlendManifest) and existing.only_in_b != self.describe().only_in_b

    def describe(self) -> BlendManifest:
        a, b, _ = self._pair
        return BlendManifest(
            a=self.labels[0],
            b=self.labels[1],
            alpha=self._how.alpha,
            method=self._how.method,
            rounding=self.recipe.rounding,
            max_shard_size=self.recipe.max_shard_size,
            only_in_a=sorted(a.keys() - b.keys()),
            only_in_b=sorted(b.keys() - a.keys()),
        )
