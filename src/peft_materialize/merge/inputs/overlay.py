"""Laying an adapter's tokenizer, template and settings over the base's, so that loading gives the adapter's."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.files.text import decode, json_bytes
from peft_materialize.common.locations.side_files import TEMPLATE, VOCABULARY, side_object

from .tokenizer import has_vocabulary, special_token, token_id

Files = dict[str, InputFile | bytes]
_TOKENIZER, _PROCESSOR, _GENERATION = "tokenizer_config.json", "processor_config.json", "generation_config.json"
_JINJA, _PROCESSORS_TEMPLATE = "chat_template.jinja", "chat_template.json"
# A file, a key that shows its kind, and the part of processor_config.json that loaders would take in its place.
_PROCESSOR_PARTS = (
    ("preprocessor_config.json", "image_processor_type", "image_processor"),
    ("preprocessor_config.json", "feature_extractor_type", "feature_extractor"),
    ("preprocessor_config.json", "feature_extractor_type", "audio_processor"),
    ("video_preprocessor_config.json", "video_processor_type", "video_processor"),
)


def overlay(base: Mapping[str, InputFile | bytes], adapter: Mapping[str, InputFile]) -> Files:
    """A tokenizer or template replaces the base's as a set, since a leftover file of the old one can win on loading."""
    files = dict(base)
    if not adapter:
        return files
    settings = side_object(adapter, _TOKENIZER)
    if has_vocabulary(adapter):
        _drop(files, VOCABULARY)
        if _TOKENIZER in adapter:
            _drop(files, re.compile(r"(special_tokens_map|added_tokens)\.json"))
    if settings.get("eos_token"):
        files.pop("special_tokens_map.json", None)
    _replace_template(files, adapter)
    if _PROCESSOR not in adapter:
        _drop_keys(files, [part for name, kind, part in _PROCESSOR_PARTS if kind in side_object(adapter, name)])
    files |= adapter
    if (
        _GENERATION not in adapter
        and (end := special_token(adapter, "eos_token"))
        and end != special_token(base, "eos_token")
    ):
        _stop_at(files, end)
    return files


def _drop(files: Files, kind: re.Pattern[str]) -> None:
    for name in list(filter(kind.fullmatch, files)):
        del files[name]


def _drop_keys(files: Files, keys: Iterable[str]) -> None:
    if (unwanted := set(keys)) and unwanted & (settings := side_object(files, _PROCESSOR)).keys():
        files[_PROCESSOR] = json_bytes({key: value for key, value in settings.items() if key not in unwanted})


def _tokenizers_template(files: Mapping[str, InputFile | bytes]) -> Any:
    if (file := files.get(_JINJA)) is None:
        return side_object(files, _TOKENIZER).get("chat_template")
    return file.decode() if isinstance(file, bytes) else decode(file.read(0, file.size), file.label)


def _replace_template(files: Files, adapter: Mapping[str, InputFile]) -> None:
    template = _tokenizers_template(adapter)
    own_files = set(filter(TEMPLATE.fullmatch, adapter))
    if not template and not own_files:
        return
    if own_files <= {_JINJA} and _PROCESSOR not in adapter and template == _tokenizers_template(files):
        return  # the tokenizer was saved unchanged, and a processor may have a template of its own
    processor_had_one = any(name in files for name in (_JINJA, _PROCESSORS_TEMPLATE))
    processor_had_one |= "chat_template" in side_object(files, _PROCESSOR)
    _drop(files, TEMPLATE)
    _drop_keys(files, ["chat_template"])
    has_processor = any(name.endswith(_PROCESSOR) for name in (*files, *adapter))
    if has_processor and processor_had_one and not own_files and isinstance(template, str):
        files[_JINJA] = template.encode(errors="replace")  # a processor does not look in the tokenizer's settings


def _stop_at(files: Files, token: str) -> None:
    """Trainer adds a new end token to the live model's generation config, and PEFT does not save that."""
    if (index := token_id(files, token)) is None:
        return
    if _GENERATION in files:
        settings = side_object(files, _GENERATION)
    else:  # transformers would take these from the model's config
        config = side_object(files, "config.json")
        parts = [part for part in (config.get("text_config"), config) if isinstance(part, dict)]
        settings = {
            key: value
            for part in parts
            for key, value in part.items()
            if re.fullmatch(r"(forced_)?(bos|eos|pad|decoder_start)_token_id", key) and value is not None
        }
    stated = settings.get("eos_token_id")
    ends = stated if isinstance(stated, list) else [] if stated is None else [stated]
    if index not in ends:
        files[_GENERATION] = json_bytes(settings | {"eos_token_id": [index, *ends]})
