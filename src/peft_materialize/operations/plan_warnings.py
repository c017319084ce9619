"""What leaves doubt about a merge, once its adapters are bound to the base."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..adapters.binding import Binding
from ..adapters.config import AdapterConfig
from ..adapters.files import AdapterFiles
from ..adapters.methods import VARIANT_FIELDS
from ..adapters.trainers import TRAINERS
from ..architecture.configs import text_settings
from ..architecture.layout import Layout
from ..architecture.lookup import completed_config
from ..architecture.vllm_heads import always_tied_in_vllm
from ..checkpoints.base import Base
from ..checkpoints.tokenizer import has_vocabulary, tokenizer_size
from ..units import counted
from .inputs import Inputs
from .stages import lost_tokens, repeated_stages


def plan_warnings(inputs: Inputs, bindings: list[Binding], layout: Layout, config: dict[str, Any]) -> Iterator[str]:
    if left_out := [key for binding in bindings for key in binding.adapter.left_out]:
        parts = {key.partition(".lora_")[0].removesuffix(".weight").rpartition(".")[2] for key in left_out}
        yield f"left out on request: {counted(len(left_out), 'adapter tensor')}, of {', '.join(sorted(parts)[:12])}"
    if missing := [name for binding in bindings for name in binding.missing]:
        yield f"partial adapter: no weights for {counted(len(missing), 'layer')}, from {missing[0]}"
    yield from tokens_without_rows(bindings[-1].adapter.files, inputs.base, bindings[-1].layout)
    if not inputs.run.added_tokens:
        yield from rows_without_tokens(inputs.adapters, inputs.base, config)
    yield from inputs.run.warnings
    for binding in bindings:
        yield from binding.doubts
        yield from _unknown_fields(binding.adapter.config)
    yield from _unmet_settings(inputs, config)
    yield from _parameters_without_weights(inputs, bindings)
    yield from head_in_vllm(layout, config)
    yield from repeated_stages(bindings, inputs.recipe)
    yield from lost_tokens(inputs.adapters)


def tokens_without_rows(trained: AdapterFiles | Base, base: Base, layout: Layout) -> list[str]:
    """No refusal, since a padding token is often added and never used. Some bases' own tokenizers have such ids too."""
    size = tokenizer_size(trained.side_files)
    shape = layout.shapes.get(f"{layout.input_embedding}.weight")
    if not shape or not size or size <= shape[0] or size <= (tokenizer_size(base.side_files) or 0):
        return []
    return [
        f"the tokenizer of {trained.label} has {size} tokens, and the model rows for {shape[0]}: the "
        "rest cannot be used. If training resized the embeddings, save them with save_embedding_layers=True"
    ]


def rows_without_tokens(trained: Sequence[AdapterFiles | Base], base: Base, config: dict[str, Any]) -> list[str]:
    """No refusal, since the rows may be padding. A run that saved its tokenizer leaves no doubt either way."""
    before, after = (text_settings(one).get("vocab_size") for one in (base.config, config))
    if not (before and after and after > before) or any(has_vocabulary(one.side_files) for one in trained):
        return []
    if not has_vocabulary(base.side_files) or (tokenizer_size(base.side_files) or 0) > before:
        return []
    return [
        f"{trained[-1].label} has {counted(after - before, 'embedding row')} more than the base, but no tokenizer, so "
        "the output has no tokens for them. Unless they are padding, save the run's tokenizer in that folder"
    ]


def _unknown_fields(config: AdapterConfig) -> Iterator[str]:
    known = {*VARIANT_FIELDS, *(name for trainer in TRAINERS for name in trainer.fields)}
    unknown = [name for name, value in config.values.items() if value and name not in known]
    if unknown and config.method != "LORA":  # PEFT does the merging, and acts on the fields that it knows
        from ..adapters.live import peft_fields

        unknown = [name for name in unknown if name not in peft_fields(config.method)]
    if unknown:
        shown = ", ".join(f"{name} = {config.values[name]!r:.40}" for name in unknown[:8])
        yield f"{config.label} sets {shown}, which is not known here, and was not applied"


def _unmet_settings(inputs: Inputs, config: dict[str, Any]) -> Iterator[str]:
    if inputs.run.expected:
        complete = completed_config(config)
        for name, value in inputs.run.expected.items():
            if value not in (found := (complete.get(name), text_settings(complete).get(name))):
                yield f"the run's config has {name} {value}, but the adapter's tensors give the output {found[1]}"


def _parameters_without_weights(inputs: Inputs, bindings: list[Binding]) -> Iterator[str]:
    layout = bindings[-1].layout
    given = {*layout.stored_as, *layout.opaque, *(name for binding in bindings for name in binding.saved)}
    given |= {name for binding in bindings for name in binding.resized}
    # Where the config names no class, the head is our own guess.
    scope = "" if bindings[-1].config.get("architectures") else f"{layout.prefix}."
    optional = set(layout.optional)
    lacking = [
        name
        for name in layout.shapes
        if name.startswith(scope) and name not in optional and given.isdisjoint(layout.tied_with(name))
    ]
    if lacking:
        yield (
            f"{inputs.base.label} has no weights for {counted(len(lacking), 'parameter')} of {layout.architecture}: "
            f"{', '.join(lacking[:6])}. transformers would start them at random, and vLLM may serve NaN"
        )


def head_in_vllm(layout: Layout, config: dict[str, Any]) -> Iterator[str]:
    head, embedding = f"{layout.output_embedding}.weight", f"{layout.input_embedding}.weight"
    if (family := always_tied_in_vllm(config)) and head in layout.shapes and embedding not in layout.tied_with(head):
        yield (
            f"the output's {layout.output_embedding} differs from its embedding, but vLLM always ties the two for "
            f"{family}: it ignores that head or fails to load. Evaluate it with transformers, or train with "
            "ensure_weight_tying=True"
        )
