"""Two safetensors files, or two model folders, interpolated."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..architecture.configs import with_dtype
from ..checkpoints.base import CONFIG, open_base
from ..checkpoints.location import LocalFolder
from ..errors import MaterializeError
from ..manifest import BlendManifest
from ..options.declaration import option
from ..options.parsers import OneOf, parse_number
from ..options.recipe import OPTIONS, Recipe
from ..plan.plan import Plan
from ..progress import Progress
from ..storage.digests import InputFile, LocalFile
from ..storage.hashing import digests
from ..storage.text import json_bytes
from ..tensors.files import read_tensors
from ..units import counted
from .blend_pair import Pair, line_up
from .blend_plan import plan_blend
from .operation import Operation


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
        return Pair(read_tensors(self.files[0]), read_tensors(self.files[1]), {})

    @functools.cached_property
    def float_plan(self) -> Plan:
        a, b, config = self._pair
        plan = plan_blend(a, b, self._how.alpha, self._how.method == "slerp", self.recipe.dtype)
        if not self._models:
            return plan
        first, warnings = self._models[0], list(plan.warnings)
        if extra := sorted(b.keys() - a.keys()):
            warnings.append(f"A's config may not know {counted(len(extra), 'tensor')} of B alone, from {extra[0]}")
        config = config if self.recipe.dtype == "auto" else with_dtype(config, self.recipe.dtype)
        changed = {} if config == first.stored_config else {CONFIG: json_bytes(config)}
        return dataclasses.replace(plan, side_files=first.side_files | changed, warnings=tuple(warnings))

    def describe(self) -> BlendManifest:
        a, b, _ = self._pair
        return BlendManifest(
            a=self.labels[0],
            b=self.labels[1],
            alpha=self._how.alpha,
            method=self._how.method,
            max_shard_size=self.recipe.max_shard_size,
            only_in_a=sorted(a.keys() - b.keys()),
            only_in_b=sorted(b.keys() - a.keys()),
        )
