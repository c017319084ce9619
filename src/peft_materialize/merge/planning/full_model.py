"""`--model`: a full fine-tune, made into a folder that vLLM can load."""

import dataclasses
import re
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.findings import Finding
from peft_materialize.common.locations.locate import locate
from peft_materialize.common.locations.location import Subfolder
from peft_materialize.common.options.declaration import flag_of
from peft_materialize.common.options.recipe import OPTIONS, Recipe
from peft_materialize.common.progress import Progress
from peft_materialize.formats.architecture.layout import is_multimodal
from peft_materialize.merge.compute.plan import Plan
from peft_materialize.merge.inputs.base import Base, open_base
from peft_materialize.merge.inputs.full_model import FullModel
from peft_materialize.merge.inputs.model_files import left_behind
from peft_materialize.merge.inputs.roles import ScannedFile
from peft_materialize.merge.inputs.scan.full_model import ModelCheckpoint, scan_full_model, settle_full_model
from peft_materialize.merge.inputs.scan.tokenizers import open_given_tokenizer
from peft_materialize.merge.inputs.trainers import step_of
from peft_materialize.merge.manifest import MergeManifest

from .audits.untrained import equals_base
from .container import is_part_of
from .operation import Operation
from .run_input import read_input_settings
from .spec import FullModelSpec, InputSettings, RunSettings, how_to_run

_WRAPPER_CLASS = re.compile(
    r"OptimizedModule|DistributedDataParallel|FullyShardedDataParallel|DeepSpeedEngine|CheckpointWrapper|PeftModel\w*"
)


class FullFineTune(Operation):
    """The base gives the side files that the model lacks, and the rest of a container of which it is a part."""

    spec: FullModelSpec
    _whole: FullModel  # as the output has it

    def __init__(self, checkpoint: ModelCheckpoint, base: Base | None, recipe: Recipe, progress: Progress) -> None:
        tokenizer = open_given_tokenizer(recipe, progress)
        checkpoint = settle_full_model(checkpoint, base, tokenizer)
        recipe = recipe.for_base(is_quantized=bool(checkpoint.model.quantization))
        stage = (checkpoint.run, checkpoint.model.side_files)
        # With no base to compare it with, the model's template counts as the one that it started with.
        started_with = (base or checkpoint.model).side_files
        input_settings, self._of_input = read_input_settings([stage], started_with, tokenizer)
        spec = _resolve(checkpoint.model, base, input_settings, recipe)
        self.model = spec.loaded_model
        super().__init__(spec, recipe, progress, self.model)
        self.base = base
        self.record = checkpoint.run.record
        self.labels = [(base or self.model).label, self.model.label]
        self._checkpoint = checkpoint

    def plan_floats(self) -> Plan:
        from .full_model_plan import plan_full_model, whole_model
        from .stray_names import with_mended_names

        self._whole, of_names = with_mended_names(whole_model(self.spec))
        plan = plan_full_model(self._whole, self.spec)
        return dataclasses.replace(plan, findings=(*of_names, *plan.findings))

    def input_findings(self) -> list[Finding]:
        findings = list(self._checkpoint.findings)
        if self.base:
            findings += [*self.base.location.findings, *left_behind(Subfolder(self.base.location), self.base.files)]
        return [*findings, *self._of_input]

    def evidence(self) -> Any:
        """The base's weights are compared with the model's, and are too large to hash for that alone."""
        base = [self.base.label, self.base.location.commit] if self.base else None
        return {"base": base, "is_step_zero": self._is_step_zero()}

    def audit_against_evidence(self) -> list[Finding]:
        if self.base is None or not any(self.spec.options.scale):
            return []
        return list(equals_base(self._whole, self.base, self._is_step_zero()))

    def _is_step_zero(self) -> bool:
        name = self._checkpoint.surroundings.root.label.rpartition("/")[2]
        return self.recipe.in_sweep and step_of(name) == 0

    def card_folders(self) -> list[Subfolder]:
        of_base = [Subfolder(self.base.location)] if self.base else []
        return [*of_base, *self._checkpoint.surroundings.side_folders]

    def scanned_files(self) -> list[list[ScannedFile]]:
        return [self._checkpoint.files]

    def describe(self) -> MergeManifest:
        tensors = self.float_plan.tensors
        config = self._whole.config
        return MergeManifest(
            base_model=self.labels[0],
            adapter=self.model.label,
            model=self.model.label,
            container=f"full_{config.get('model_type')}" if is_multimodal(config) else "causal_lm",
            base_commit=(self.base or self.model).location.commit,
            options=self.recipe.recorded_options(),
            layers_merged=len({name.rpartition(".")[0] for name in tensors}),
        )


def open_full_fine_tune(recipe: Recipe, progress: Progress) -> FullFineTune:
    """Scan the checkpoint that --model names, and resolve it with its base."""
    _refuse_options_for_adapters(recipe)
    is_scaled = recipe.scale != (1,)
    if is_scaled and recipe.base is None:
        raise MaterializeError(f"{recipe.model} can be scaled only against its base", "pass --base")
    base = None
    if recipe.base:
        needs_whole_files = is_scaled or recipe.trust_remote_code
        base = open_base(locate(recipe.base, recipe, progress, by_range=not needs_whole_files))
    location = locate(str(recipe.model), recipe, progress, by_range=bool(recipe.push_to or recipe.dry_run))
    return FullFineTune(scan_full_model(location, recipe), base, recipe, progress)


def _refuse_options_for_adapters(recipe: Recipe) -> None:
    flags = [
        flag_of(name)
        for name, declaration in OPTIONS.items()
        if declaration.for_adapters and getattr(recipe, name) != declaration.default
    ]
    if recipe.engine == "transformers":
        flags.append("--engine transformers")
    if flags:
        raise MaterializeError(f"{flags[0]} is for adapters, and {recipe.model} is taken as a full model", "drop it")


def _resolve(model: FullModel, base: Base | None, input_settings: InputSettings, recipe: Recipe) -> FullModelSpec:
    how = how_to_run(recipe, model)
    in_container = base is not None and is_part_of(model, base)
    run = RunSettings(
        input=input_settings,
        architectures=None if in_container else _real_classes(model, base),
        in_container=in_container,
    )
    if base and not in_container and recipe.scale == (1,):
        base = dataclasses.replace(base, weights_files={}, index={}, weight_map={})
    return FullModelSpec(base, model, recipe.merge_options(), run, how)


def _real_classes(model: FullModel, base: Base | None) -> tuple[str, ...] | None:
    """FSDP2 renames the model's class, and other wrappers put their own in its place. None if nothing is to mend."""
    stated = model.config.get("architectures") or []
    own = [re.sub(r"^(FSDP)+", "", name) for name in map(str, stated) if not _WRAPPER_CLASS.fullmatch(name)]
    if not own and base and base.config.get("model_type") == model.config.get("model_type"):
        own = base.config.get("architectures") or []
    return tuple(own) if own != stated else None
