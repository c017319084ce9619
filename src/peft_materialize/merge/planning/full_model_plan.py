"""Planning the output of a full fine-tune. Its tensors must be exactly the model that its config describes."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec import structs

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.text import json_bytes
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.side_files import is_usual_model_file, loadable
from peft_materialize.common.units import counted
from peft_materialize.formats.architecture import configs
from peft_materialize.formats.architecture.layout import Layout, Placement
from peft_materialize.formats.tensors.dtypes import FLOATS
from peft_materialize.formats.tensors.sources import Resized, Source, Tensors
from peft_materialize.merge.compute.edits import Replace
from peft_materialize.merge.compute.plan import Change, Plan, PlannedTensor, output_dtype
from peft_materialize.merge.inputs.base import CONFIG, Base
from peft_materialize.merge.inputs.full_model import FullModel
from peft_materialize.merge.inputs.overlay import Files, overlay
from peft_materialize.merge.inputs.ties import BaseLayouts
from peft_materialize.merge.inputs.tokenizer import has_vocabulary, without_training_limits

from .audits.parameters import head_in_vllm, lacking_parameters
from .audits.vocabulary import rows_without_tokens, tokens_without_rows
from .container import put_into
from .model_input.special_tokens import with_usable_special_tokens
from .side_files import with_input_settings
from .spec import FullModelSpec

Config = dict[str, Any]


def whole_model(spec: FullModelSpec) -> FullModel:
    """Return the model as the output has it: inside its container, and with its real class."""
    model = spec.loaded_model
    if spec.run.in_container and spec.base:
        return put_into(model, spec.base)
    if spec.run.architectures is None:
        return model
    return model.rebuilt(model.config | {"architectures": list(spec.run.architectures)}, model.tensors)


def plan_full_model(model: FullModel, spec: FullModelSpec) -> Plan:
    """Plan the output from the result of `whole_model`."""
    base = spec.base
    options = spec.options
    layouts = BaseLayouts(model, spec.how.trust_remote_code)
    config = _with_its_vocabulary(model, layouts)
    layout = layouts.of(config)
    _refuse_misfits(model, layout, has_base=base is not None)
    config = _final_config(config, layout, options.dtype)

    sources, findings = _selected(model, base if spec.run.in_container else None, layout, options.ignore_keys)
    tensors = {
        name: PlannedTensor(name, source, output_dtype(source, options.dtype)) for name, source in sources.items()
    }
    if base and options.scale != (1,):
        tensors = _scaled(tensors, layout, base, spec)

    files, of_input = with_input_settings(_side_files(model, base), spec.run.input)
    if config != model.stored_config:
        files[CONFIG] = json_bytes(config)
    files, of_tokens = with_usable_special_tokens(files, base.side_files if base else {}, config)
    reads_input = has_vocabulary(files) or any(name.startswith(("tokenizer", "preprocessor")) for name in files)
    if "vocab_size" in configs.text_settings(config) and not reads_input:
        findings.append(finding("no-tokenizer", f"{model.label} has no tokenizer, so the output has none"))
    if base:
        findings += [*tokens_without_rows(model, base, layout), *rows_without_tokens([model], base, config)]
    findings += head_in_vllm(layout, config)
    return Plan(tensors, files, changed=frozenset(tensors), findings=(*findings, *of_input, *of_tokens))


def _final_config(config: Config, layout: Layout, dtype: str) -> Config:
    if config.get("architectures") == [] and layout.architecture:  # it named only a wrapper
        config = config | {"architectures": [layout.architecture]}
    head = f"{layout.output_embedding}.weight"
    embedding = f"{layout.input_embedding}.weight"
    if layout.unties_by_config and head in layout.stored_as and embedding not in layout.tied_with(head):
        config = configs.untied(config)  # FSDP can break a tie, and vLLM would then ignore the trained head
    return config if dtype == "auto" else configs.with_dtype(config, dtype)


def _with_its_vocabulary(model: FullModel, layouts: BaseLayouts) -> Config:
    """Training may have resized the embeddings, which a config from the base does not know."""
    layout = layouts.of(model.config)
    embedding = f"{layout.input_embedding}.weight"
    for name in layout.stored_as.get(embedding, []):
        shape = model.tensors[name].shape
        if shape != layout.shapes[embedding] and shape[1:] == layout.shapes[embedding][1:]:
            return configs.with_vocabulary(model.config, shape[0])
    return model.config


def _refuse_misfits(model: FullModel, layout: Layout, has_base: bool) -> None:
    """Refuse tensors of the wrong shape, and parameters that have no tensor."""
    config = model.side_files[CONFIG].label
    hint = "save the run's config.json beside the weights"
    if not has_base:
        hint = f"pass the model that the training started from as --base, or {hint}"
    for name, placement in layout.placements.items():
        shape = model.tensors[name].shape
        expected = layout.shapes[placement.parameter]
        if placement.whole and shape != expected:
            if not all(shape):
                hint = "it was saved without gathering: keep DeepSpeed's global_stepN folder beside it"
            raise MaterializeError(
                f"{model.label}: {name} is {list(shape)}, and {config} makes it {list(expected)}", hint
            )
        if model.shards and not placement.whole and placement.parameter in layout.rearranged_on_load:
            raise MaterializeError(
                f"transformers rearranges {placement.parameter} when it saves it, which cannot be done on shards",
                "gather the model and call save_pretrained, then pass that folder",
            )
    given = {*layout.stored_as, *layout.rearranged_on_load, *layout.optional}
    lacking = lacking_parameters(layout, model.config, given)
    if not lacking:
        return
    message = (
        f"{model.label} has no weights for {counted(len(lacking), 'parameter')} of the {layout.architecture} "
        f"that {config} describes\n  first: {lacking[0]}"
    )
    strays = [name for name in model.tensors if name not in layout.placements]
    if strays:
        message += f"\n  it has {strays[0]} instead, which cannot be matched in just one way"
    raise MaterializeError(message, hint)


def _selected(
    model: FullModel, container: Base | None, layout: Layout, ignore_keys: Sequence[str]
) -> tuple[Tensors, list[Finding]]:
    """Return the tensors to write. A folder may hold parts that only vLLM loads, but extra shards are a trainer's."""
    ignored = [name for name in model.tensors if any(re.search(pattern, name) for pattern in ignore_keys)]
    needed = [name for name in ignored if name in layout.placements]
    if needed:
        raise MaterializeError(f"--ignore-keys matches {needed[0]}, which the model needs", "narrow the pattern")
    tensors = {name: source for name, source in model.tensors.items() if name not in ignored}
    of_container = container.tensors if container else {}
    extra = [name for name in tensors if name not in layout.placements and tensors[name] is not of_container.get(name)]
    if model.shards and extra:
        raise MaterializeError(
            f"{model.label} has {counted(len(extra), 'tensor')} with no place in a {layout.architecture}, "
            f"from {extra[0]}",
            "check the base, or skip them with --ignore-keys if they are the trainer's own, as a value head is",
        )
    if not ignored:
        return tensors, []
    return tensors, [finding("left-out", f"left out on request: {counted(len(ignored), 'tensor')}, from {ignored[0]}")]


def _scaled(
    tensors: dict[str, PlannedTensor], layout: Layout, base: Base, spec: FullModelSpec
) -> dict[str, PlannedTensor]:
    """Plan base + scale · (model − base). New rows and heads are written whole."""
    base_layout = BaseLayouts(base, spec.how.trust_remote_code).of(base.config)
    scaled = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.dtype not in FLOATS:
            continue
        placement = layout.placements.get(name)
        before = _in_base(name, placement, base, base_layout)
        is_head = not name.startswith(f"{layout.prefix}.")
        if before is None and is_head and layout.architecture != base_layout.architecture:
            continue
        if before is None or before.shape[1:] != tensor.shape[1:]:
            raise MaterializeError(
                f"{base.label} has no {name} of shape {list(tensor.shape)} to scale against",
                "check that the base is the model that the training started from",
            )
        old_rows = None
        if before.shape != tensor.shape:
            old_rows = min(before.shape[0], tensor.shape[0])
            before = Resized(tensor.shape, before.dtype, before)
        tied = layout.tied_with(placement.parameter) if placement else []
        scaled[name] = structs.replace(
            tensor,
            source=before,
            changes=(Change((Replace(tensor.source),), spec.options.scale[0], old_rows),),
            seed=tied[0] if len(tied) > 1 else "",  # so that tied tensors are rounded alike
            inputs_are_rows=placement is not None and layout.has_inputs_as_rows(placement),
        )
    return scaled


def _in_base(name: str, placement: Placement | None, base: Base, base_layout: Layout) -> Source | None:
    """Return the base's tensor of this name, or else the one that the base ties it to."""
    if name in base.tensors:
        return base.tensors[name]
    tied = base_layout.tied_with(placement.parameter) if placement and placement.whole else []
    for parameter in tied:
        for stored in base_layout.stored_as.get(parameter, []):
            if base_layout.placements[stored].whole:
                return base.tensors[stored]
    return None


def _side_files(model: FullModel, base: Base | None) -> Files:
    inherited = base.side_files if base else {}
    usual = {name: file for name, file in model.side_files.items() if is_usual_model_file(name)}
    others = {name: file for name, file in model.side_files.items() if name not in usual}
    files: Files = overlay(inherited, usual) if base else dict(usual)
    files |= others
    files |= without_training_limits(files, inherited)
    return {name: loadable(name, file) for name, file in files.items()}
