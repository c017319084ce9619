"""A merge whose tensors are computed when they are asked for."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import MaterializeError, os_errors
from .kernels.kernel import Arithmetic, rounding_facts
from .manifest import Manifest, check_delta_kept, merge_manifest, warnings_of
from .operations.inputs import Inputs
from .options.recipe import parse_path
from .progress import Progress
from .storage.files import require_space
from .targets.folder import Destination, refuse_inputs
from .targets.shards import write_folder
from .targets.single_file import write_file
from .tensors.sources import Shape

if TYPE_CHECKING:
    import torch

    from .adapters.binding import Binding
    from .plan.plan import Plan


class Merge:
    """One merge: its inputs, and the plan that is made from them on first use."""

    def __init__(self, inputs: Inputs, progress: Progress) -> None:
        self.inputs, self.recipe, self.progress = inputs, inputs.recipe, progress
        self.arithmetic = Arithmetic(self.recipe.device, self.recipe.rounding)
        self._lock = threading.Lock()

    @functools.cached_property
    def _planned(self) -> tuple[Plan, list[Binding]]:
        from .operations.adapter_plan import plan_adapters

        return plan_adapters(self.inputs, self.progress)

    @property
    def plan(self) -> Plan:
        return self._planned[0]

    @property
    def bindings(self) -> list[Binding]:
        return self._planned[1]

    def prepared(self) -> Plan:
        """The plan, ready to be read."""
        with self._lock:
            if self.plan.prepare:
                self.plan.prepare()
                self.plan.prepare = None
        return self.plan

    def hash_inputs(self) -> None:
        hashing = self.inputs.hashing()
        if hashing.size < 1 << 29:
            hashing.run(self.recipe.workers, self.progress)
            return
        # An unseen base: plan meanwhile, so that a refusal does not wait for the digests.
        with hashing.in_background(self.recipe.workers, self.progress):
            _ = self.plan

    def write(self, folder: Path) -> Manifest:
        """Fill a staging folder, and pass the gates."""
        recipe = self.recipe
        require_space(folder.parent.parent, self.plan.size)
        files, measures = write_folder(
            self.prepared(), folder, recipe.max_shard_size, self.arithmetic, recipe.workers, self.progress
        )
        return self.gated(merge_manifest(self.inputs, self.plan, files, rounding_facts(measures)), folder)

    def gated(self, manifest: Manifest, folder: Path) -> Manifest:
        """The checks that flags outside the key ask for. A hit must pass them too."""
        if self.recipe.lora_r or (manifest["missing_layers"] and not self.recipe.allow_partial):
            _ = self.plan  # planning makes both
        check_delta_kept(manifest, self.recipe.min_delta_kept)
        if not self.recipe.verify:
            return manifest
        from .checks.logits import check_logits

        return manifest | {"logits": check_logits(folder, self.inputs.base, self.bindings, self.recipe, self.progress)}

    def destination(self, path: Path, overwrite: bool, in_cache: bool = False) -> Destination:
        return Destination(path, self.inputs.contents, overwrite, self.recipe.rehash, in_cache)

    def warn(self, manifest: Manifest) -> None:
        for warning in warnings_of(manifest):
            self.progress.on_warning(warning)


class MergedModel(Mapping[str, "torch.Tensor"]):
    """A merged model's tensors by their on-disk names. Each one is computed anew when it is read."""

    def __init__(self, merge: Merge) -> None:
        self._merge = merge
        self.shapes: dict[str, Shape] = {name: tensor.shape for name, tensor in merge.plan.tensors.items()}
        self.layers_merged: int = merge.plan.facts["layers_merged"]
        self.param_count: int = merge.plan.param_count

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self.shapes:
            raise KeyError(name)
        with os_errors():
            return self._merge.arithmetic.load(self._merge.prepared().tensors[name])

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
        merge, target = self._merge, parse_path(path, "the path")
        overwrite = overwrite or merge.recipe.overwrite
        with os_errors(target):
            refuse_inputs(target, merge.inputs.paths)
            if target.suffix == ".safetensors":
                self._save_file(target, overwrite)
                return target
            merge.hash_inputs()
            destination = merge.destination(target, overwrite)
            manifest = destination.look()
            manifest = merge.gated(manifest, target) if manifest else destination.build(merge.write, merge.progress)[0]
        merge.warn(manifest)
        return target

    def _save_file(self, target: Path, overwrite: bool) -> None:
        merge = self._merge
        if merge.recipe.verify:
            raise MaterializeError("a lone weights file cannot be run, so verify does not apply", "save a folder")

        def gate(rounding: dict[str, Any]) -> None:
            facts = merge_manifest(merge.inputs, merge.plan, {}, rounding)
            check_delta_kept(facts, merge.recipe.min_delta_kept)
            merge.warn(facts)

        write_file(merge.prepared(), target, merge.arithmetic, overwrite, merge.progress, gate)
