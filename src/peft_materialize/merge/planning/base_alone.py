"""The base with no adapter, in the form that a merge gives it, so that a server can swap one for the other."""

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.text import json_bytes
from peft_materialize.common.locations.locate import locate
from peft_materialize.common.locations.side_files import loadable
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.common.progress import Progress
from peft_materialize.formats.architecture import configs
from peft_materialize.merge.compute.plan import Plan, PlannedTensor, output_dtype
from peft_materialize.merge.inputs.base import CONFIG, open_base
from peft_materialize.merge.inputs.overlay import overlay
from peft_materialize.merge.inputs.scan.tokenizers import open_given_tokenizer
from peft_materialize.merge.manifest import MergeManifest

from .model_input.special_tokens import with_usable_special_tokens
from .operation import Operation
from .spec import BaseSpec, how_to_run


class BaseAlone(Operation):
    """A merge of no adapter."""

    spec: BaseSpec

    def __init__(self, recipe: Recipe, progress: Progress) -> None:
        if recipe.base is None:
            raise MaterializeError("there is nothing to serve", "pass --base, --adapter or both")
        self.base = open_base(locate(recipe.base, recipe, progress))
        recipe = recipe.for_base(is_quantized=bool(self.base.quantization))
        tokenizer = open_given_tokenizer(recipe, progress) or {}
        spec = BaseSpec(self.base, (), recipe.merge_options(), tokenizer, how_to_run(recipe, self.base))
        super().__init__(spec, recipe, progress, self.base)
        self.labels = [self.base.label]

    def plan_floats(self) -> Plan:
        base = self.spec.base
        dtype = self.spec.options.dtype
        files = {name: loadable(name, file) for name, file in overlay(base.side_files, self.spec.tokenizer).items()}
        config = base.config if dtype == "auto" else configs.with_dtype(base.config, dtype)
        if config != base.stored_config:
            files[CONFIG] = json_bytes(config)
        files, notes = with_usable_special_tokens(files, base.side_files, config)
        tensors = {
            name: PlannedTensor(name, source, output_dtype(source, dtype)) for name, source in base.tensors.items()
        }
        return Plan(tensors, files, findings=(*base.mended_names(), *notes))

    def describe(self) -> MergeManifest:
        return MergeManifest(
            base_model=self.base.label, base_commit=self.base.location.commit, options=self.recipe.recorded_options()
        )
