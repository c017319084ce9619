"""`--scale` for sentence-transformers' layers that follow the transformer. Each is a file of its own."""

from collections.abc import Iterator, Sequence

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import sha256_of
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.side_files import holds_weights
from peft_materialize.common.options.recipe import MergeOptions
from peft_materialize.formats.tensors.files import read_tensors
from peft_materialize.merge.inputs.adapters.files import AdapterFiles
from peft_materialize.merge.inputs.base import Base


def scaled_layers(base: Base, adapters: Sequence[AdapterFiles], options: MergeOptions) -> dict[str, bytes]:
    """Return the layers' files that --scale changes."""
    names = [name for name in _layers_to_mix(base, adapters, options) if _can_scale(name, base, options)]
    return {name: _scaled_layer(name, base, adapters, options.scale) for name in names}


def layers_not_combined(base: Base, adapters: Sequence[AdapterFiles], options: MergeOptions) -> Iterator[Finding]:
    """Name each layer that should be mixed, and that can only be copied."""
    for name in _layers_to_mix(base, adapters, options):
        if not _can_scale(name, base, options):
            message = f"{name} was trained too, and is copied from the last adapter, whatever the scales"
            yield finding("dense-not-combined", message)


def _layers_to_mix(base: Base, adapters: Sequence[AdapterFiles], options: MergeOptions) -> list[str]:
    """List the files that a copy from the last adapter would get wrong. A layer with one version is taken whole."""
    if not options.combine and set(options.scale) == {1}:
        return []
    holders = [base.side_files, *(adapter.layers for adapter in adapters)]
    names = sorted({name for adapter in adapters for name in adapter.layers if holds_weights(name)})
    return [name for name in names if len({sha256_of(files[name]) for files in holders if name in files}) > 1]


def _can_scale(name: str, base: Base, options: MergeOptions) -> bool:
    return name.endswith(".safetensors") and name in base.side_files and not options.combine


def _scaled_layer(name: str, base: Base, adapters: Sequence[AdapterFiles], scales: Sequence[float]) -> bytes:
    """Each stage gives before + scale · (saved − before), as for a module that is saved whole."""
    from safetensors.torch import save

    stored = {key: source.load() for key, source in read_tensors(base.side_files[name]).items()}
    shapes = {key: tensor.shape for key, tensor in stored.items()}
    values = {key: tensor.float() for key, tensor in stored.items()}
    for adapter, scale in zip(adapters, scales, strict=True):
        file = adapter.layers.get(name)
        if file is None:
            continue
        saved = {key: source.load().float() for key, source in read_tensors(file).items()}
        if {key: tensor.shape for key, tensor in saved.items()} != shapes:
            raise MaterializeError(f"{file.label} has other shapes than the base's {name}", "merge it at scale 1")
        values = {key: before.lerp(saved[key], scale) for key, before in values.items()}
    return save({key: value.to(stored[key].dtype) for key, value in values.items()}, {"format": "pt"})
