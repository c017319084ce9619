"""`--model`: a full fine-tune, made into a folder that vLLM can load."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.hashing import digests
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.locate import locate
from peft_materialize.common.locations.location import Location, Subfolder
from peft_materialize.common.locations.side_files import unexplained_weights
from peft_materialize.common.options.declaration import flag_of
from peft_materialize.common.options.recipe import OPTIONS, Recipe
from peft_materialize.common.progress import Progress
from peft_materialize.formats.architecture.layout import is_multimodal
from peft_materialize.merge.compute.plan import Plan
from peft_materialize.merge.inputs.adapters.record import RECORD
from peft_materialize.merge.inputs.base import Base, open_base
from peft_materialize.merge.inputs.borrowed import borrow, checkpoint_around
from peft_materialize.merge.inputs.full_model import FullModel, open_full_model
from peft_materialize.merge.inputs.inventory import (
    find_adapter_file,
    find_model,
    is_adapter_alone,
    refuse_unread_shards,
)
from peft_materialize.merge.inputs.prompt import read_prompt, unserved_parts
from peft_materialize.merge.inputs.roles import is_harmless, step_of
from peft_materialize.merge.manifest import MergeManifest

from .audits.untrained import equals_base
from .container import is_part_of, put_into
from .operation import Operation

_WRAPPER_CLASS = re.compile(
    r"OptimizedModule|DistributedDataParallel|FullyShardedDataParallel|DeepSpeedEngine|CheckpointWrapper|PeftModel\w*"
)


def _open_model(location: Location, trusts_code: bool) -> FullModel:
    if inventory := find_model(location):
        return open_full_model(inventory, trusts_code)
    if is_adapter_alone(location):
        raise MaterializeError(f"--model {location.label} is an adapter, not a full model", "pass it as --adapter")
    refuse_unread_shards(location)
    raise MaterializeError(
        f"{location.label} holds no model: neither transformers' weights, nor FSDP's or DeepSpeed's shards",
        "pass one checkpoint's folder, or evaluate a run's checkpoints with materialize sweep",
    )


def _unused_weights(model: FullModel) -> Iterator[Finding]:
    used = {name.rpartition("/")[2] for name in model.files}
    if others := [name for name in unexplained_weights(model.location, used) if not is_harmless(name)]:
        yield finding(
            "unused-files", f"{model.label} also holds {', '.join(others[:12])}, which the merge does not use"
        )
    if not model.shards and (adapter := find_adapter_file(model.location)):
        name = f"{adapter.folder.name}/{adapter.adapter_file}".lstrip("/")
        yield finding(
            "unused-files",
            f"{model.label} also holds {name}, which the merge does not use",
            "unless its weights have that adapter in them already, pass the folder as --adapter",
        )


def _real_classes(model: FullModel, base: Base | None) -> list[str] | None:
    """FSDP2 renames the model's class, and other wrappers put their own in its place. None if nothing is to mend."""
    stated = model.config.get("architectures") or []
    own = [re.sub(r"^(FSDP)+", "", name) for name in map(str, stated) if not _WRAPPER_CLASS.fullmatch(name)]
    if not own and base and base.config.get("model_type") == model.config.get("model_type"):
        own = base.config.get("architectures") or []
    return own if own != stated else None


class FullFineTune(Operation):
    """The base gives the side files that the model lacks, and the rest of a container of which it is a part."""

    def __init__(self, recipe: Recipe, progress: Progress) -> None:
        given = [name for name, one in OPTIONS.items() if one.for_adapters and getattr(recipe, name) != one.default]
        if given or recipe.engine == "transformers":
            flag = flag_of(given[0]) if given else "--engine transformers"
            raise MaterializeError(f"{flag} is for adapters, and {recipe.model} is taken as a full model", "drop it")
        is_scaled = recipe.scale != (1,)
        if is_scaled and recipe.base is None:
            raise MaterializeError(f"{recipe.model} can be scaled only against its base", "pass --base")
        by_range = not is_scaled and not recipe.trust_remote_code  # so that unused weights are not downloaded
        base = self.base = open_base(locate(recipe.base, recipe, progress, by_range)) if recipe.base else None
        location = locate(str(recipe.model), recipe, progress, by_range=bool(recipe.push_to or recipe.dry_run))
        model = _open_model(location, recipe.trust_remote_code).with_config(base)
        self._own_files = model.files
        self._borrowed = borrow(model.inventory, model.side_files, base.side_files if base else {})
        self.model = dataclasses.replace(model, side_files=self._borrowed.files | model.side_files)
        inventory = model.inventory
        self._prompt = read_prompt([Subfolder(checkpoint_around(inventory)[0]), *inventory.side_folders])
        holders = [folder for folder in inventory.side_folders if RECORD in folder.files]
        self.record = holders[-1].open(RECORD) if holders else None
        self._is_part = bool(base and is_part_of(self.model, base))
        self._classes = None if self._is_part else _real_classes(model, base)
        super().__init__(recipe, progress, self.model)
        self._base_files = (base.files if is_scaled or self._is_part else base.side_files) if base else {}
        self.files = list(dict.fromkeys([*self._base_files.values(), *self.model.files.values()]))
        self.labels = [(base or model).label, model.label]

    @property
    def contents(self) -> dict[str, Any]:
        run = {
            "side_files": digests(self._borrowed.files),
            "system_prompt": self._prompt and self._prompt.system,
            "architectures": self._classes is not None and [self._classes],
            "in_container": self._is_part,
        }
        found = {"base": digests(self._base_files), "model": digests(self._own_files)}
        found_in_run = {"run": {name: value for name, value in run.items() if value}} if any(run.values()) else {}
        return found | {"options": self.recipe.content_options()} | found_in_run

    @functools.cached_property
    def _whole(self) -> FullModel:
        """As the output has it."""
        if self._is_part and self.base:
            return put_into(self.model, self.base)
        if self._classes is None:
            return self.model
        return self.model.rebuilt(self.model.config | {"architectures": self._classes}, self.model.tensors)

    @functools.cached_property
    def float_plan(self) -> Plan:
        from .full_model_plan import plan_full_model

        plan = plan_full_model(self._whole, self.base, self._prompt, self.recipe)
        untrained = (
            equals_base(self._whole, self.base, self._is_step_zero) if self.base and any(self.recipe.scale) else ()
        )
        return dataclasses.replace(plan, findings=(*self._findings_of_files(), *plan.findings, *untrained))

    @property
    def _is_step_zero(self) -> bool:
        root = checkpoint_around(self.model.inventory)[0]
        return self.recipe.in_sweep and step_of(root.label.rpartition("/")[2]) == 0

    def _findings_of_files(self) -> list[Finding]:
        of_base = self.base.location.findings if self.base else ()
        of_prompt = unserved_parts(self._prompt, self.model.side_files, self.base.side_files if self.base else {})
        own = [*self.model.location.findings, *self._borrowed.findings, *_unused_weights(self.model)]
        return [*of_base, *own, *of_prompt]

    def unkeyed_facts(self) -> Any:
        base = self.base and [self.base.label, self.base.location.commit]  # whose weights are compared, and not hashed
        return [self._findings_of_files(), base, self._is_step_zero]

    def describe(self) -> MergeManifest:
        config, tensors = self._whole.config, self.float_plan.tensors
        return MergeManifest(
            base_model=self.labels[0],
            adapter=self.model.label,
            model=self.model.label,
            container=f"full_{config.get('model_type')}" if is_multimodal(config) else "causal_lm",
            base_commit=(self.base or self.model).location.commit,
            options=self.recipe.recorded_options(),
            layers_merged=len({name.rpartition(".")[0] for name in tensors}),
        )
