"""Takes an adapter's keys apart, such as `base_model.model.model.layers.0.mlp.up_proj.lora_A.weight`."""

import re
from collections.abc import Iterable

from peft_materialize.merge.inputs.disk_names import WRAPPERS

_LEADING = re.compile(r"^(?:module\.|base_model\.model\.)+")
_ADAPTER_NAME = re.compile(
    r"(\.lora_[AB](?=\.[^.]+\.(?:weight|bias)$)|\.lora_embedding_[AB]|\.trainable_tokens_delta)\.[^.]+"
)
_MAGNITUDE = re.compile(r"\.lora_magnitude_vector(\.[^.]+){0,2}$")
_HOLDERS = {"base_layer", "modules_to_save", "original_module", "token_adapter"}

LORA_KEY = re.compile(
    r"(?P<module>.+?)(?P<nesting>(?:\.base_layer)*)"
    r"\.(?P<part>lora_A\.weight|lora_B\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector)"
)
TOKENS_KEY = re.compile(r"(?P<module>.+?)(?:\.token_adapter)?(?:\.base_layer)?\.trainable_tokens_delta")
PEFT_PREFIX = "base_model.model."


def adapter_names(keys: Iterable[str]) -> set[str]:
    """Return the adapter names that the keys still hold, such as `default` in `lora_A.default.weight`."""
    matches = filter(None, map(_ADAPTER_NAME.search, keys))
    return {match[0].rpartition(".")[2] for match in matches}


def normal_key(key: str, names: Iterable[str] = ()) -> str:
    """Drop training wrappers, PEFT's prefix and the adapter's name. A saved module's key needs `names` for that."""
    key = ".".join(part for part in key.split(".") if part not in WRAPPERS)
    for name in names:
        key = key.replace(f".modules_to_save.{name}.", ".modules_to_save.")
    key = _LEADING.sub("", key).replace(f".{PEFT_PREFIX}", ".")
    key = _MAGNITUDE.sub(".lora_magnitude_vector", _ADAPTER_NAME.sub(r"\1", key))
    return ".".join(part for part in key.split(".") if part != "default")


def wrapped_part(keys: Iterable[str]) -> str:
    """Return the sub-model that PEFT wrapped, if the keys were saved from a model around it."""
    parts = {_LEADING.sub("", key).rpartition(f".{PEFT_PREFIX}")[0] for key in keys if ".lora_" in key}
    return normal_key(parts.pop()) if len(parts) == 1 else ""


def parameter_name(key: str) -> str:
    """Return the name that a tensor which was saved whole has in the plain model."""
    return ".".join(part for part in key.split(".") if part not in _HOLDERS)


def module_name(key: str) -> str:
    """Return the name of the module that a key belongs to."""
    match = LORA_KEY.fullmatch(key) or TOKENS_KEY.fullmatch(key)
    return match["module"] if match else parameter_name(key).rpartition(".")[0]


def is_shared(key: str) -> bool:
    """Return whether a tensor belongs to the method as a whole, as VeRA's projections do."""
    return key.startswith("base_model.")
