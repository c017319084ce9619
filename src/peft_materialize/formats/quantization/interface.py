"""The interface of a quantization format. Each format's module defines one `Format`, which `formats.py` lists."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from peft_materialize.formats.tensors.dtypes import byte_view
from peft_materialize.formats.tensors.sources import Source, Stored, Tensors

from .dequantized import Dequantized

Settings = dict[str, Any]  # a model's `quantization_config`
ACTIVATIONS = "activations"
KV_CACHE = "KV cache"


class Unsupported(Exception):
    """The quantization cannot be undone exactly. The message completes the sentence "The base is quantized with …"."""


class Parts:
    """A checkpoint's tensors, while a format replaces its quantized layers with floats.

    For each layer, the format calls `take` for each of its parts, such as `qweight` and `scales`, and then `put`.
    """

    def __init__(self, stored: Tensors) -> None:
        self.tensors = dict(stored)
        self._taken: list[str] = []

    def take(self, name: str) -> Source:
        """Return a tensor, and mark it as a part of the current layer. Raises KeyError if it is missing."""
        self._taken.append(name)
        return self.tensors[name]

    def take_optional(self, name: str) -> Source | None:
        """Do what `take` does, but return None for a missing tensor."""
        return self.take(name) if name in self.tensors else None

    def put(self, name: str, floats: Dequantized) -> None:
        """Replace the parts that were taken since the last call with one tensor of floats."""
        floats.stored_as = tuple(self._taken)
        self._taken = []
        for part in set(floats.stored_as) - {name}:
            del self.tensors[part]
        self.tensors[name] = floats


class FloatLayers(NamedTuple):
    """The layers that a partly quantized output stores as floats, under every name that a loader may use for them."""

    new: list[str]  # those that the base has quantized
    old: list[str]  # those that are floats in the base too


@dataclass(frozen=True)
class Format:
    """The functions that implement one quantization format."""

    # Is called with each tensor's name. If the name marks a quantized layer, it replaces that layer with floats.
    read: Callable[[Parts, str, Settings], None]
    # Raises `Unsupported` for settings that we cannot decode.
    check: Callable[[Settings], None] = lambda settings: None
    # Returns what a server quantizes besides the weights: ACTIVATIONS, KV_CACHE, both or neither.
    at_run_time: Callable[[Settings], list[str]] = lambda settings: []
    # Returns the settings of the same model with some layers as floats, or None if vLLM cannot load such a mixture.
    # `--quantize keep` uses it. A format that vLLM does not load at all has no such function.
    with_float_layers: Callable[[Settings, FloatLayers], Settings | None] | None = None


def run_time_parts(*, activations: object, kv_cache: object) -> list[str]:
    """Return the result of a format's `at_run_time`, given a true or false value for each of the two parts."""
    return [part for part, is_quantized in ((ACTIVATIONS, activations), (KV_CACHE, kv_cache)) if is_quantized]


def with_skipped_layers(settings: Settings, key: str, floats: FloatLayers) -> Settings:
    """Add the new float layers to `settings[key]`, which lists the layers that a loader must not quantize.

    A loader fills an empty list with its own defaults. So a list that was empty must now name the old floats too.
    """
    if not floats.new:
        return settings
    already_skipped = settings.get(key) or floats.old
    return settings | {key: list(dict.fromkeys([*already_skipped, *floats.new]))}


def small_bytes(source: Source) -> bytes:
    """Return the bytes of a small tensor. A stored one is read without torch, which planning does not import."""
    if isinstance(source, Stored):
        return source.read_bytes(0, source.numel)
    return bytes(byte_view(source.load()))
