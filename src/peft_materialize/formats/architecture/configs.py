"""The few changes that a merge makes to config.json. Each returns a new dict."""

from typing import Any

Config = dict[str, Any]
_OLD_ROPE_FIELDS: tuple[str, ...] = ("rope_scaling", "rope_theta", "rope_local_base_freq")
_TEXT_PARTS = ("text_config", "llm_config", "language_config")


def text_part(config: Config) -> str | None:
    return next((part for part in _TEXT_PARTS if isinstance(config.get(part), dict)), None)


def untied(config: Config) -> Config:
    """Said at both levels of a container, since loaders differ in which they read."""
    result = config | {"tie_word_embeddings": False}
    if part := text_part(config):
        result[part] = untied(config[part])
    return result


def with_vocabulary(config: Config, size: int) -> Config:
    part = text_part(config)
    result = config | ({"vocab_size": size} if "vocab_size" in config or not part else {})
    if part:
        result[part] = with_vocabulary(config[part], size)
    return result


def with_labels(config: Config, count: int) -> Config:
    if len(config.get("id2label") or ()) == count:
        return config
    labels = {str(index): f"LABEL_{index}" for index in range(count)}
    rest = {key: value for key, value in config.items() if key not in ("num_labels", "_num_labels")}
    return rest | {"id2label": labels, "label2id": {label: int(index) for index, label in labels.items()}}


def with_dtype(config: Config, dtype: str, outermost: bool = True) -> Config:
    result = {
        key: with_dtype(value, dtype, outermost=False) if isinstance(value, dict) else value
        for key, value in config.items()
    }
    stated = [key for key in ("dtype", "torch_dtype") if config.get(key)]
    return result | dict.fromkeys(stated or (["dtype"] if outermost else []), dtype)


def with_vocabulary_of(config: Config, other: Config) -> Config:
    result = {key: value for key, value in config.items() if key != "vocab_size"}
    if "vocab_size" in other:
        result["vocab_size"] = other["vocab_size"]
    if part := text_part(config):
        result[part] = with_vocabulary_of(config[part], other[part])
    return result


def with_changes(config: Config, changes: Config) -> Config:
    """`changes` is nested as the config is. New RoPE parameters take the place of their older spellings."""
    outdated = _OLD_ROPE_FIELDS if "rope_parameters" in changes else ()
    outdated += ("num_labels", "_num_labels") if "id2label" in changes else ()
    result = {key: value for key, value in config.items() if key not in outdated}
    for key, value in changes.items():
        result[key] = with_changes(config.get(key) or {}, value) if key.endswith("_config") else value
    return result


def for_text_model(config: Config, changes: Config) -> Config:
    """Changes to the language model, nested for this config."""
    part = text_part(config)
    return {part: changes} if part and changes else changes


def text_settings(config: Config) -> Config:
    return config[part] if (part := text_part(config)) else config


def without_token_ids(changes: Config) -> Config:
    return {
        key: without_token_ids(value) if key.endswith("_config") else value
        for key, value in changes.items()
        if not key.endswith("_token_id")
    }
