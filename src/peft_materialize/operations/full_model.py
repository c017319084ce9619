"""`--model`: a full fine-tune, made into a folder that vLLM can load."""

import functools
from collections.abc import Iterator
from typing import Any

from ..adapters.files import WEIGHTS, find_weights
from ..adapters.run_files import is_harmless
from ..architecture.layout import is_multimodal
from ..checkpoints.base import Base, open_base
from ..checkpoints.full_model import FullModel, find_model_files
from ..errors import MaterializeError
from ..findings import Finding, finding
from ..manifest import MergeManifest
from ..options.declaration import flag_of
from ..options.recipe import OPTIONS, Recipe
from ..plan.plan import Plan
from ..progress import Progress
from ..sources.hub import locate
from ..sources.side_files import unexplained_weights
from ..storage.hashing import digests
from .operation import Operation

_FOR_ADAPTERS = (
    "adapter", "combine", "lora_alpha", "lora_r", "target_modules", "allow_partial", "base_quantization", "verify",
)  # fmt: skip


def _open_model(recipe: Recipe, base: Base | None, progress: Progress) -> FullModel:
    location = locate(str(recipe.model), recipe, progress, by_range=bool(recipe.push_to or recipe.dry_run))
    if model := find_model_files(location, recipe.trust_remote_code):
        return model.with_config(base)
    if find_weights(location):
        raise MaterializeError(f"--model {location.label} is an adapter, not a full model", "pass it as --adapter")
    raise MaterializeError(
        f"{location.label} holds no model: neither transformers' weights, nor FSDP's or verl's shards",
        "pass one checkpoint's folder, or evaluate a run's checkpoints with materialize sweep",
    )


def _unused_weights(model: FullModel) -> Iterator[Finding]:
    used = {name.rpartition("/")[2] for name in model.files}
    if others := [name for name in unexplained_weights(model.location, used) if not is_harmless(name)]:
        yield finding(
            "unused-files", f"{model.label} also holds {', '.join(others[:12])}, which the merge does not use"
        )
    if not model.shards and (adapter := next((name for name in model.location.names() if name in WEIGHTS), None)):
        yield finding(
            "unused-files",
            f"{model.label} also holds {adapter}, which the merge does not use",
            "unless its weights have that adapter in them already, pass the folder as both --base and --adapter",
        )


class FullFineTune(Operation):
    """The base gives the side files that the model lacks. Its weights count only for a `--scale` other than 1."""

    def __init__(self, recipe: Recipe, progress: Progress) -> None:
        given = [name for name in _FOR_ADAPTERS if getattr(recipe, name) != OPTIONS[name].default]
        if given or recipe.engine == "transformers":
            flag = flag_of(given[0]) if given else "--engine transformers"
            raise MaterializeError(f"{flag} is for adapters, and {recipe.model} is taken as a full model", "drop it")
        is_scaled = recipe.scale != (1,)
        if is_scaled and recipe.base is None:
            raise MaterializeError(f"{recipe.model} can be scaled only against its base", "pass --base")
        by_range = not is_scaled and not recipe.trust_remote_code  # so that unused weights are not downloaded
        self.base = open_base(locate(recipe.base, recipe, progress, by_range)) if recipe.base else None
        self.model = _open_model(recipe, self.base, progress)
        super().__init__(recipe, progress, self.model)
        self._base_files = (self.base.files if is_scaled else self.base.side_files) if self.base else {}
        self.files = list(dict.fromkeys([*self._base_files.values(), *self.model.files.values()]))
        self.labels = [(self.base or self.model).label, self.model.label]

    @property
    def contents(self) -> dict[str, Any]:
        options = self.recipe.content_options()
        return {"base": digests(self._base_files), "model": digests(self.model.files), "options": options}

    @functools.cached_property
    def float_plan(self) -> Plan:
        from .full_model_plan import plan_full_model

        return plan_full_model(self.model, self.base, self.recipe, self.unkeyed_facts())

    def unkeyed_facts(self) -> list[Finding]:
        of_base = self.base.location.findings if self.base else ()
        return [*of_base, *self.model.location.findings, *_unused_weights(self.model)]

    def describe(self) -> MergeManifest:
        config, tensors = self.model.config, self.float_plan.tensors
        return MergeManifest(
            base_model=self.labels[0],
            adapter=self.model.label,
            model=self.model.label,
            container=f"full_{config.get('model_type')}" if is_multimodal(config) else "causal_lm",
            base_commit=(self.base or self.model).location.commit,
            options=self.recipe.recorded_options(),
            layers_merged=len({name.rpartition(".")[0] for name in tensors}),
        )
