"""Reading and editing a model's config.json. No function changes its argument.

A multimodal model nests its language model's settings under a key such as `text_config`.
"""

from typing import Any

Config = dict[str, Any]
_OLD_ROPE_FIELDS = ("rope_scaling", "rope_theta", "rope_local_base_freq")
_LABEL_COUNT_FIELDS = ("num_labels", "_num_labels")
_TEXT_PARTS = ("text_config", "llm_config", "language_config")


def text_part(config: Config) -> str | None:
    """Return the key of the nested language model's config, such as "text_config", or None if there is none."""
    return next((part for part in _TEXT_PARTS if isinstance(config.get(part), dict)), None)


def untied(config: Config) -> Config:
    """Turn `tie_word_embeddings` off, both at the top and in a nested config, since loaders read either one."""
    result = config | {"tie_word_embeddings": False}
    part = text_part(config)
    if part:
        result[part] = untied(config[part])
    return result


def with_vocabulary(config: Config, size: int) -> Config:
    """Set the language model's `vocab_size`, and its copy at the top if the config has one."""
    part = text_part(config)
    result = dict(config)
    if "vocab_size" in config or not part:
        result["vocab_size"] = size
    if part:
        result[part] = with_vocabulary(config[part], size)
    return result


def with_labels(config: Config, count: int) -> Config:
    """Give a classifier `count` labels. The config's own label names stay if there are that many."""
    if len(config.get("id2label") or ()) == count:
        return config
    labels = {str(index): f"LABEL_{index}" for index in range(count)}
    rest = {key: value for key, value in config.items() if key not in _LABEL_COUNT_FIELDS}
    return rest | {"id2label": labels, "label2id": {label: int(index) for index, label in labels.items()}}


def with_dtype(config: Config, dtype: str, outermost: bool = True) -> Config:
    """Set the dtype at every level that states one. The outermost level gets one in any case."""
    result = {
        key: with_dtype(value, dtype, outermost=False) if isinstance(value, dict) else value
        for key, value in config.items()
    }
    dtype_keys = [key for key in ("dtype", "torch_dtype") if config.get(key)]
    if outermost and not dtype_keys:
        dtype_keys = ["dtype"]
    return result | dict.fromkeys(dtype_keys, dtype)


def with_vocabulary_of(config: Config, other: Config) -> Config:
    """Copy `vocab_size`, or its absence, from another config of the same architecture, at every level."""
    result = {key: value for key, value in config.items() if key != "vocab_size"}
    if "vocab_size" in other:
        result["vocab_size"] = other["vocab_size"]
    part = text_part(config)
    if part:
        result[part] = with_vocabulary_of(config[part], other[part])
    return result


def with_changes(config: Config, changes: Config) -> Config:
    """Apply `changes`, which is nested as the config is, and drop the older fields that they supersede."""
    outdated: list[str] = []
    if "rope_parameters" in changes:
        outdated += _OLD_ROPE_FIELDS
    if "id2label" in changes:
        outdated += _LABEL_COUNT_FIELDS
    result = {key: value for key, value in config.items() if key not in outdated}
    for key, value in changes.items():
        if key.endswith("_config"):
            result[key] = with_changes(config.get(key) or {}, value)
        else:
            result[key] = value
    return result


def for_text_model(config: Config, changes: Config) -> Config:
    """Nest changes to the language model's settings where this config has them, ready for `with_changes`."""
    part = text_part(config)
    return {part: changes} if part and changes else changes


def text_settings(config: Config) -> Config:
    """Return the language model's settings: the nested config if there is one, or else the whole config."""
    part = text_part(config)
    return config[part] if part else config


def without_token_ids(changes: Config) -> Config:
    """Drop the ids of special tokens, such as `eos_token_id`, at every level."""
    return {
        key: without_token_ids(value) if key.endswith("_config") else value
        for key, value in changes.items()
        if not key.endswith("_token_id")
    }
