"""Whether a loader builds, from the output, the model that was trained."""

from collections.abc import Iterator, Sequence

from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.units import counted
from peft_materialize.formats.architecture.configs import Config, text_settings
from peft_materialize.formats.architecture.layout import Layout
from peft_materialize.formats.architecture.lookup import completed_config
from peft_materialize.formats.architecture.vllm_heads import always_tied_in_vllm
from peft_materialize.merge.inputs.adapters.binding import Binding


def unmet_settings(expected: Config, is_recorded: bool, config: Config) -> Iterator[Finding]:
    """Compare the output with the vocabulary size and weight tying of the training config.

    A record proves the vocabulary's size. A head that the run untied may still hold the embedding's values, which its
    fingerprint settles.
    """
    if not expected:
        return
    complete = completed_config(config)
    for name, value in expected.items():
        found = text_settings(complete).get(name)
        if value not in (found, complete.get(name)):
            yield finding(
                "settings-lost" if is_recorded and name == "vocab_size" else "settings-differ",
                f"the run's config has {name} {value}, but the adapter's tensors give the output {found}",
                "save the embeddings and the head with the adapter, with save_embedding_layers=True",
            )


def reshaping_settings(changes: Config, base: Layout, changed: Layout | None) -> Iterator[Finding]:
    """Name the run's settings if they change a shape. `changed` is None if no model can be built from them."""
    if changed is None or changed.shapes != base.shapes:
        shown = ", ".join(f"{name} {value!r:.60}" for name, value in list(changes.items())[:8])
        yield finding("settings-lost", f"the run's config has {shown}, which the base's weights do not fit")


def parameters_without_weights(base_label: str, bindings: Sequence[Binding]) -> Iterator[Finding]:
    """Name the parameters that neither the base nor any adapter has values for."""
    layout = bindings[-1].layout
    given = {*layout.stored_as, *layout.rearranged_on_load, *(name for binding in bindings for name in binding.saved)}
    given |= {name for binding in bindings for name in binding.resized}
    lacking = lacking_parameters(layout, bindings[-1].config, given)
    if lacking:
        yield finding(
            "weights-missing",
            f"{base_label} has no weights for {counted(len(lacking), 'parameter')} of {layout.architecture}: "
            f"{', '.join(lacking[:6])}. transformers would start them at random, and vLLM may serve NaN",
        )


def lacking_parameters(layout: Layout, config: Config, given: set[str]) -> list[str]:
    """List the parameters that a loader needs, and that are neither `given` nor tied to one that is."""
    # Where the config names no class, the head is our own guess.
    scope = "" if config.get("architectures") else f"{layout.prefix}."
    optional = set(layout.optional)
    return [
        name
        for name in layout.shapes
        if name.startswith(scope) and name not in optional and given.isdisjoint(layout.tied_with(name))
    ]


def head_in_vllm(layout: Layout, config: Config) -> Iterator[Finding]:
    """Name a trained head that vLLM would replace with the embedding."""
    head = f"{layout.output_embedding}.weight"
    embedding = f"{layout.input_embedding}.weight"
    family = always_tied_in_vllm(config)
    if family and head in layout.shapes and embedding not in layout.tied_with(head):
        yield finding(
            "head-tied",
            f"the output's {layout.output_embedding} differs from its embedding, but vLLM always ties the two for "
            f"{family}: it ignores that head or fails to load",
        )
