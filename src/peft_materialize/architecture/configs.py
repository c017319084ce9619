"""The few changes that a merge makes to config.json. Each returns a new dict."""

from typing import Any

Config = dict[str, Any]
_TEXT_PARTS = ("text_config", "llm_config", "language_config")


def _text_part(config: Config) -> str | None:
    return next((part for part in _TEXT_PARTS if isinstance(config.get(part), dict)), None)


def untied(config: Config) -> Config:
    """Said at both levels of a container, since loaders differ in which they read."""
    result = config | {"tie_word_embeddings": False}
    if part := _text_part(config):
        result[part] = untied(config[part])
    return result


def with_vocabulary(config: Config, size: int) -> Config:
    part = _text_part(config)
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
    if part := _text_part(config):
        result[part] = with_vocabulary_of(config[part], other[part])
    return result
