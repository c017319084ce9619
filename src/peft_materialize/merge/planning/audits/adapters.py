"""Whether all of an adapter was applied, and whether it has all that was trained."""

from collections.abc import Iterator, Sequence

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.units import counted
from peft_materialize.merge.inputs.adapters.binding import Binding
from peft_materialize.merge.inputs.adapters.config import AdapterConfig
from peft_materialize.merge.inputs.adapters.matching import HEAD_CLASSES, class_with_unsaved_head
from peft_materialize.merge.inputs.adapters.methods import VARIANT_FIELDS, names_a_variant
from peft_materialize.merge.inputs.base import Base
from peft_materialize.merge.inputs.ties import BaseLayouts
from peft_materialize.merge.inputs.trainers import CONFIG_FIELDS


def left_out_on_request(bindings: Sequence[Binding]) -> Iterator[Finding]:
    """Note the tensors that the options skipped, and the layers that a partial adapter lacks."""
    left_out = [key for binding in bindings for key in binding.adapter.left_out]
    if left_out:
        modules = {key.partition(".lora_")[0].removesuffix(".weight").rpartition(".")[2] for key in left_out}
        which = f"{counted(len(left_out), 'adapter tensor')}, of {', '.join(sorted(modules)[:12])}"
        yield finding("left-out", f"left out on request: {which}")
    missing = [name for binding in bindings for name in binding.missing]
    if missing:
        yield finding("partial", f"partial adapter: no weights for {counted(len(missing), 'layer')}, from {missing[0]}")


def refuse_partial(binding: Binding) -> None:
    """Refuse an adapter that lacks layers which its config targets."""
    if binding.missing:
        adapter = binding.adapter
        raise MaterializeError(
            f"{adapter.files.label}: {len(binding.missing)} layers that its config targets have no weights\n"
            f"  first: {binding.missing[0]}\n  {adapter.config.base_note}",
            "check the base, and that every pipeline stage was saved; or pass --allow-partial to merge what is there",
        )


def refuse_other_rank(binding: Binding, lora_r: int | None) -> None:
    """Refuse a bare file whose LoRAs do not have the rank that --lora-r gives."""
    files = binding.adapter.files
    if lora_r is None or files.config:
        return
    for key, rank in binding.ranks.items():
        if rank != lora_r:
            raise MaterializeError(
                f"{files.label}: {key} has rank {rank}, but --lora-r says {lora_r}", f"pass --lora-r {rank}"
            )


def unsaved_head(binding: Binding, base: Base, recorded_class: str) -> list[Finding]:
    """Check that a classifier's head was saved. The class in a record is proof, but a `task_type` may just be wrong."""
    label = binding.adapter.files.label
    task = binding.adapter.config.task
    if recorded_class:
        task = next((name for name, end in HEAD_CLASSES.items() if recorded_class.endswith(end)), None)
    if task not in HEAD_CLASSES:
        return []
    trained_as = class_with_unsaved_head(binding, BaseLayouts(base, base.trusts_code), task)
    if trained_as is None:
        return []
    cause = f"a {trained_as}, but its head started at random in training and went unsaved"
    if recorded_class:
        hint = "train with that head in modules_to_save, or pass the model that has it as --base"
        raise MaterializeError(f"{label} was trained as {cause}", hint)
    return [
        finding("head-unsaved", f"{label} names the task of {cause}. The output is a {binding.layout.architecture}")
    ]


def unknown_fields(config: AdapterConfig) -> Iterator[Finding]:
    """Name the config's fields that we do not know. Forks of PEFT add variants, such as `use_mora`."""
    known = {*VARIANT_FIELDS, *CONFIG_FIELDS}
    unknown = {name: value for name, value in config.values.items() if value and name not in known}
    if not unknown:
        return
    from peft_materialize.merge.inputs.adapters.installed_peft import peft_defaults, peft_fields

    if config.method == "LORA":
        defaults = peft_defaults(config.method)
        unknown = {name: value for name, value in unknown.items() if value != defaults.get(name)}
    else:  # PEFT does the merging, and acts on the fields that it knows
        unknown = {name: value for name, value in unknown.items() if name not in peft_fields(config.method)}
    variants = [name for name, value in unknown.items() if _may_switch_a_method(name, value)]
    if unknown:
        shown = ", ".join(f"{name} = {unknown[name]!r:.40}" for name in (variants or list(unknown))[:8])
        message = f"{config.label} sets {shown}, which is not known here, and was not applied"
        yield finding("unknown-variant" if variants else "unknown-field", message)


def _may_switch_a_method(name: str, value: object) -> bool:
    return value is True or isinstance(value, dict) or names_a_variant(name)
