"""What of an adapter was not applied."""

from collections.abc import Iterator, Sequence

from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.units import counted
from peft_materialize.merge.inputs.adapters.binding import Binding
from peft_materialize.merge.inputs.adapters.config import AdapterConfig
from peft_materialize.merge.inputs.adapters.methods import VARIANT_FIELDS, names_a_variant
from peft_materialize.merge.inputs.trainers import TRAINERS


def left_out_on_request(bindings: Sequence[Binding]) -> Iterator[Finding]:
    if left_out := [key for binding in bindings for key in binding.adapter.left_out]:
        parts = {key.partition(".lora_")[0].removesuffix(".weight").rpartition(".")[2] for key in left_out}
        which = f"{counted(len(left_out), 'adapter tensor')}, of {', '.join(sorted(parts)[:12])}"
        yield finding("left-out", f"left out on request: {which}")
    if missing := [name for binding in bindings for name in binding.missing]:
        yield finding("partial", f"partial adapter: no weights for {counted(len(missing), 'layer')}, from {missing[0]}")


def unknown_fields(config: AdapterConfig) -> Iterator[Finding]:
    """Forks of PEFT add variants, such as `use_mora`, under any version number."""
    known = {*VARIANT_FIELDS, *(name for trainer in TRAINERS for name in trainer.fields)}
    unknown = [name for name, value in config.values.items() if value and name not in known]
    if unknown and config.method != "LORA":  # PEFT does the merging, and acts on the fields that it knows
        from peft_materialize.merge.inputs.adapters.live import peft_fields

        unknown = [name for name in unknown if name not in peft_fields(config.method)]
    if unknown:
        variants = list(filter(names_a_variant, unknown))
        shown = ", ".join(f"{name} = {config.values[name]!r:.40}" for name in (variants or unknown)[:8])
        message = f"{config.label} sets {shown}, which is not known here, and was not applied"
        yield finding("unknown-variant" if variants else "unknown-field", message)
