"""What a format's file gives to `formats.py`, and what it is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from peft_materialize.formats.tensors.dtypes import byte_size, byte_view
from peft_materialize.formats.tensors.sources import Source, Stored, Tensors

from .dequantized import Dequantized

Settings = dict[str, Any]  # a model's `quantization_config`
ACTIVATIONS, KV_CACHE = "activations", "KV cache"


class Unsupported(Exception):
    """A kind of quantization that cannot be undone exactly. The message continues "… is quantized with"."""


class Parts:
    """A checkpoint's tensors while a format reads them. It takes a layer's parts, and puts floats instead."""

    def __init__(self, stored: Tensors) -> None:
        self.tensors = dict(stored)
        self._taken: list[str] = []

    def take(self, name: str) -> Source:
        self._taken.append(name)
        return self.tensors[name]

    def take_if_there(self, name: str) -> Source | None:
        return self.take(name) if name in self.tensors else None

    def put(self, name: str, floats: Dequantized) -> None:
        floats.stored_as, self._taken = tuple(self._taken), []
        for part in set(floats.stored_as) - {name}:
            del self.tensors[part]
        self.tensors[name] = floats


class FloatLayers(NamedTuple):
    """The layers of an output that are floats, by every name that a loader may know them by."""

    new: list[str]  # quantized in the base
    old: list[str]  # floats in the base too


@dataclass(frozen=True)
class Format:
    # Called for each tensor's name. If that one marks a quantized layer, it takes the layer's parts and puts floats.
    read: Callable[[Parts, str, Settings], None]
    # Raises Unsupported.
    check: Callable[[Settings], None] = lambda settings: None
    # What a server quantizes besides the weights: ACTIVATIONS, KV_CACHE, both or neither.
    at_run_time: Callable[[Settings], list[str]] = lambda settings: []
    # The settings of the same model with some layers as floats, or None if vLLM cannot load such a mixture.
    # A format that vLLM does not load at all has no such function.
    leave_out: Callable[[Settings, FloatLayers], Settings | None] | None = None


def with_names(settings: Settings, key: str, floats: FloatLayers) -> Settings:
    """Add to a list of layers to skip. Loaders guess an empty list, so a new one must name the old floats too."""
    if not floats.new:
        return settings
    return settings | {key: list(dict.fromkeys([*(settings.get(key) or floats.old), *floats.new]))}


def small_bytes(source: Source) -> bytes:
    """Without torch where it can, since plans are made before torch is loaded."""
    if isinstance(source, Stored):
        return source.file.read(source.offset, byte_size(source.numel, source.dtype))
    return bytes(byte_view(source.load()))
