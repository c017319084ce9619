"""`--scale` for sentence-transformers' further layers, which are files of their own beside the model."""

from collections.abc import Sequence

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import sha256_of
from peft_materialize.common.locations.side_files import holds_weights
from peft_materialize.formats.tensors.files import read_tensors
from peft_materialize.merge.inputs.adapters.files import AdapterFiles
from peft_materialize.merge.inputs.base import Base


def unscaled_layers(base: Base, adapters: Sequence[AdapterFiles], scales: Sequence[float], combined: bool) -> list[str]:
    """The files that a copy from the last adapter would get wrong. A layer that only one holder has is taken whole."""
    if not combined and set(scales) == {1}:
        return []
    holders = [base.side_files, *(files.run.modules for files in adapters)]
    names = sorted({name for modules in holders[1:] for name in modules if holds_weights(name)})
    return [name for name in names if len({sha256_of(one[name]) for one in holders if name in one}) > 1]


def can_scale(name: str, base: Base) -> bool:
    return name.endswith(".safetensors") and name in base.side_files


def scaled_layer(name: str, base: Base, adapters: Sequence[AdapterFiles], scales: Sequence[float]) -> bytes:
    """Each stage gives before + scale · (saved − before), as for a module that is saved whole."""
    from safetensors.torch import save

    stored = {key: source.load() for key, source in read_tensors(base.side_files[name]).items()}
    values = {key: tensor.float() for key, tensor in stored.items()}
    for files, scale in zip(adapters, scales, strict=True):
        if file := files.run.modules.get(name):
            saved = {key: source.load().float() for key, source in read_tensors(file).items()}
            if {key: one.shape for key, one in saved.items()} != {key: one.shape for key, one in values.items()}:
                raise MaterializeError(f"{file.label} has other shapes than the base's {name}", "merge it at scale 1")
            values = {key: before.lerp(saved[key], scale) for key, before in values.items()}
    return save({key: value.to(stored[key].dtype) for key, value in values.items()}, {"format": "pt"})
