"""A merge whose tensors are computed when they are asked for."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from peft_materialize.common.errors import os_errors
from peft_materialize.common.findings import Finding
from peft_materialize.common.options.parsers import parse_path
from peft_materialize.formats.tensors.dtypes import Shape

from .outputs.folder import Folder
from .outputs.single_file import SingleFile
from .pipeline import Merge, check_only, execute

if TYPE_CHECKING:
    import torch


class MergedModel(Mapping[str, "torch.Tensor"]):
    """A merged model's tensors by their on-disk names. Each one is computed anew when it is read.

    Opening one runs every check of a merge, which computes each changed tensor once.
    """

    def __init__(self, merge: Merge) -> None:
        self._merge = merge
        self.findings: list[Finding] = check_only(merge).findings
        self.shapes: dict[str, Shape] = {name: tensor.shape for name, tensor in merge.plan.tensors.items()}
        self.layers_merged: int = merge.describe().layers_merged
        self.param_count: int = merge.plan.param_count

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self.shapes:
            raise KeyError(name)
        with os_errors():
            return self._merge.kernel.load(self._merge.ready_plan().tensors[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __repr__(self) -> str:
        return f"<MergedModel: {len(self)} tensors, {self.param_count} parameters, {self.layers_merged} layers merged>"

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write the folder that `materialize` would, or the tensors alone if the name ends in .safetensors."""
        target = parse_path(path, "the path")
        kind = SingleFile if target.suffix == ".safetensors" else Folder
        execute(self._merge, kind(target, overwrite or self._merge.recipe.overwrite))
        return target
