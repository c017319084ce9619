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
from peft_materialize.formats.architecture.layout import Layout
from peft_materialize.formats.tensors.dtypes import FLOATS
from peft_materialize.formats.tensors.sources import Resized, Source, Tensors
from peft_materialize.merge.compute.edits import Replace
from peft_materialize.merge.compute.plan import Change, Plan, PlannedTensor, output_dtype
from peft_materialize.merge.inputs.base import CONFIG, Base
from peft_materialize.merge.inputs.full_model import FullModel
from peft_materialize.merge.inputs.overlay import Files, overlay
from peft_materialize.merge.inputs.prompt import with_system_prompt
from peft_materialize.merge.inputs.ties import BaseLayouts
from peft_materialize.merge.inputs.tokenizer import has_vocabulary, without_training_limits

from .audits.parameters import head_in_vllm, lacking_parameters
from .audits.vocabulary import rows_without_tokens, tokens_without_rows
from .container import put_into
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
    if config.get("architectures") == [] and layout.architecture:  # it named only a wrapper
        config = config | {"architectures": [layout.architecture]}
    _refuse_misfits(model, layout)
    head, embedding = f"{layout.output_embedding}.weight", f"{layout.input_embedding}.weight"
    if layout.unties_by_config and head in layout.stored_as and embedding not in layout.tied_with(head):
        config = configs.untied(config)  # FSDP can break a tie, and vLLM would then ignore the trained head
    config = config if options.dtype == "auto" else configs.with_dtype(config, options.dtype)
    sources, findings = _selected(model, base if spec.run.in_container else None, layout, options.ignore_keys)
    tensors = {name: PlannedTensor(name, one, output_dtype(one, options.dtype)) for name, one in sources.items()}
    if base and options.scale != (1,):
        tensors = _scaled(tensors, layout, base, spec)
    files, of_prompt = with_system_prompt(_side_files(model, base), spec.run.system_prompt)
    files = files | ({} if config == model.stored_config else {CONFIG: json_bytes(config)})
    reads_input = has_vocabulary(files) or any(name.startswith(("tokenizer", "preprocessor")) for name in files)
    if "vocab_size" in configs.text_settings(config) and not reads_input:
        findings.append(finding("no-tokenizer", f"{model.label} has no tokenizer, so the output has none"))
    if base:
        findings += [*tokens_without_rows(model, base, layout), *rows_without_tokens([model], base, config)]
    findings += head_in_vllm(layout, config)
    return Plan(tensors, files, changed=frozenset(tensors), findings=(*findings, *of_prompt))


def _with_its_vocabulary(model: FullModel, layouts: BaseLayouts) -> Config:
    """Training may have resized the embeddings, which a config from the base does not know."""
    layout = layouts.of(model.config)
    embedding = f"{layout.input_embedding}.weight"
    for name in layout.stored_as.get(embedding, []):
        shape = model.tensors[name].shape
        if shape != layout.shapes[embedding] and shape[1:] == layout.shapes[embedding][1:]:
            return configs.with_vocabulary(model.config, shape[0])
    return model.config


def _refuse_misfits(model: FullModel, layout: Layout) -> None:
    config = model.side_files[CONFIG].label
    hint = "pass the model that the training started from as --base, or save the run's config.json beside the weights"
    for name, placement in layout.placements.items():
        shape, expected = model.tensors[name].shape, layout.shapes[placement.parameter]
        if placement.whole and shape != expected:
            raise MaterializeError(
                f"{model.label}: {name} is {list(shape)}, and {config} makes it {list(expected)}",
                hint
                if all(shape)
                else "it was saved without gathering: keep DeepSpeed's global_stepN folder beside it",
            )
        if model.shards and not placement.whole and placement.parameter in layout.rearranged_on_load:
            raise MaterializeError(
                f"transformers rearranges {placement.parameter} when it saves it, which cannot be done on shards",
                "gather the model and call save_pretrained, then pass that folder",
            )
    if lacking := lacking_parameters(
        layout, model.config, {*layout.stored_as, *layout.rearranged_on_load, *layout.optional}
    ):
        others = [name for name in model.tensors if name not in layout.placements]
        raise MaterializeError(
            f"{model.label} has no weights for {counted(len(lacking), 'parameter')} of the {layout.architecture} "
            f"that {config} describes\n  first: {lacking[0]}" + (f"\n  it has {others[0]} instead" if others else ""),
            hint,
        )


def _selected(
    model: FullModel, base: Base | None, layout: Layout, ignore_keys: Sequence[str]
) -> tuple[Tensors, list[Finding]]:
    """A folder may hold parts that only vLLM loads. Extra tensors in shards are the trainer's own."""
    ignored = [name for name in model.tensors if any(re.search(pattern, name) for pattern in ignore_keys)]
    if needed := [name for name in ignored if name in layout.placements]:
        raise MaterializeError(f"--ignore-keys matches {needed[0]}, which the model needs", "narrow the pattern")
    tensors = {name: source for name, source in model.tensors.items() if name not in ignored}
    extra = [name for name in tensors if name not in layout.placements] if model.shards else []
    if extra := [name for name in extra if not (base and tensors[name] is base.tensors.get(name))]:  # a container's own
        raise MaterializeError(
            f"{model.label} has {counted(len(extra), 'tensor')} with no place in a {layout.architecture}, "
            f"from {extra[0]}",
            "check --base, or skip them with --ignore-keys if they are the trainer's own, as a value head is",
        )
    if not ignored:
        return tensors, []
    return tensors, [finding("left-out", f"left out on request: {counted(len(ignored), 'tensor')}, from {ignored[0]}")]


def _scaled(
    tensors: dict[str, PlannedTensor], layout: Layout, base: Base, spec: FullModelSpec
) -> dict[str, PlannedTensor]:
    """base + scale · (model − base). New rows and heads are written whole."""
    theirs = BaseLayouts(base, spec.how.trust_remote_code).of(base.config)

    def in_base(name: str) -> Source | None:
        placement = layout.placements.get(name)
        tied = theirs.tied_with(placement.parameter) if placement and placement.whole else []
        names = [
            name,
            *(one for other in tied for one in theirs.stored_as.get(other, []) if theirs.placements[one].whole),
        ]
        return next((base.tensors[one] for one in names if one in base.tensors), None)

    scaled = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.dtype not in FLOATS:
            continue
        before, old_rows = in_base(name), None
        if before is None and layout.architecture != theirs.architecture and not name.startswith(f"{layout.prefix}."):
            continue
        if before is None or before.shape[1:] != tensor.shape[1:]:
            raise MaterializeError(
                f"{base.label} has no {name} of shape {list(tensor.shape)} to scale against",
                "pass the model that the training started from as --base",
            )
        if before.shape != tensor.shape:
            before, old_rows = Resized(tensor.shape, before.dtype, before), min(before.shape[0], tensor.shape[0])
        change = Change((Replace(tensor.source),), spec.options.scale[0], old_rows)
        tied = layout.tied_with(layout.placements[name].parameter) if name in layout.placements else []
        by_rows = name in layout.placements and layout.has_inputs_as_rows(layout.placements[name])
        seed = tied[0] if tied[1:] else ""
        scaled[name] = structs.replace(tensor, source=before, changes=(change,), seed=seed, inputs_are_rows=by_rows)
    return scaled


def _side_files(model: FullModel, base: Base | None) -> Files:
    inherited = base.side_files if base else {}
    usual = {name: file for name, file in model.side_files.items() if is_usual_model_file(name)}
    files = (overlay(inherited, usual) if base else dict(usual)) | {
        name: file for name, file in model.side_files.items() if name not in usual
    }
    files |= without_training_limits(files, inherited)
    return {name: loadable(name, file) for name, file in files.items()}
