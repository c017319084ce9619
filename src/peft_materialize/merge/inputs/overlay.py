"""Lays a checkpoint's tokenizer, template and settings over the base's, so that a loader gets the checkpoint's."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.files.text import json_bytes
from peft_materialize.common.locations.side_files import GENERATION_CONFIG, TEMPLATE, VOCABULARY, side_object

from .tokenizer import JINJA, SETTINGS, SideFiles, chat_template, has_vocabulary, special_token, token_id

Files = dict[str, InputFile | bytes]
_PROCESSOR = "processor_config.json"
_PROCESSORS_TEMPLATE = "chat_template.json"
# A file, a key that shows its kind, and the part of processor_config.json that loaders would take in its place.
_PROCESSOR_PARTS = (
    ("preprocessor_config.json", "image_processor_type", "image_processor"),
    ("preprocessor_config.json", "feature_extractor_type", "feature_extractor"),
    ("preprocessor_config.json", "feature_extractor_type", "audio_processor"),
    ("video_preprocessor_config.json", "video_processor_type", "video_processor"),
)
_TOKEN_ID_FIELD = re.compile(r"(forced_)?(bos|eos|pad|decoder_start)_token_id")


def overlay(base: SideFiles, trained: Mapping[str, InputFile]) -> Files:
    """Return the base's side files with the checkpoint's over them.

    A tokenizer or a template replaces the base's as a set, since a leftover file of the old one can win on loading.
    """
    files = dict(base)
    if not trained:
        return files
    if has_vocabulary(trained):
        _drop(files, VOCABULARY)
        if SETTINGS in trained:
            _drop(files, re.compile(r"(special_tokens_map|added_tokens)\.json"))
    end_token = special_token(trained, "eos_token")
    if side_object(trained, SETTINGS).get("eos_token"):
        files.pop("special_tokens_map.json", None)
    _drop_replaced_template(files, trained)
    if _PROCESSOR not in trained:
        hidden_parts = [part for name, kind, part in _PROCESSOR_PARTS if kind in side_object(trained, name)]
        _drop_from_processor(files, hidden_parts)
    files |= trained
    # Trainer adds a new end token to the live model's generation config, and PEFT does not save that.
    if GENERATION_CONFIG not in trained and end_token and end_token != special_token(base, "eos_token"):
        end_id = token_id(files, end_token)
        if end_id is not None:
            add_stop_token(files, end_id)
    return files


def _drop(files: Files, kind: re.Pattern[str]) -> None:
    for name in list(filter(kind.fullmatch, files)):
        del files[name]


def _drop_from_processor(files: Files, keys: Iterable[str]) -> None:
    unwanted = set(keys)
    settings = side_object(files, _PROCESSOR) if unwanted else {}
    if unwanted & settings.keys():
        files[_PROCESSOR] = json_bytes({key: value for key, value in settings.items() if key not in unwanted})


def _drop_replaced_template(files: Files, trained: Mapping[str, InputFile]) -> None:
    """Remove each copy of the base's template that a loader would prefer to the checkpoint's."""
    template = chat_template(trained)
    template_files = set(filter(TEMPLATE.fullmatch, trained))
    if not template and not template_files:
        return
    if template_files <= {JINJA} and _PROCESSOR not in trained and template == chat_template(files):
        return  # the tokenizer was saved unchanged, and a processor may have a template of its own
    processor_had_one = JINJA in files or _PROCESSORS_TEMPLATE in files
    processor_had_one |= "chat_template" in side_object(files, _PROCESSOR)
    _drop(files, TEMPLATE)
    _drop_from_processor(files, ["chat_template"])
    has_processor = any(name.endswith(_PROCESSOR) for name in (*files, *trained))
    if has_processor and processor_had_one and not template_files and isinstance(template, str):
        files[JINJA] = template.encode(errors="replace")  # a processor does not look in the tokenizer's settings


def generation_settings(files: SideFiles) -> dict[str, Any]:
    """Return the generation config. Without that file, transformers takes the token ids from the model's config."""
    if GENERATION_CONFIG in files:
        return side_object(files, GENERATION_CONFIG)
    config = side_object(files, "config.json")
    settings: dict[str, Any] = {}
    for part in (config.get("text_config"), config):
        if isinstance(part, dict):
            settings |= {
                key: value for key, value in part.items() if _TOKEN_ID_FIELD.fullmatch(key) and value is not None
            }
    return settings


def stop_tokens(files: SideFiles) -> list[int]:
    """List the ids at which the generation settings stop."""
    stated = generation_settings(files).get("eos_token_id")
    if stated is None:
        return []
    return stated if isinstance(stated, list) else [stated]


def add_stop_token(files: Files, index: int) -> None:
    """Make generation stop at this token too."""
    stops = stop_tokens(files)
    if index not in stops:
        files[GENERATION_CONFIG] = json_bytes(generation_settings(files) | {"eos_token_id": [index, *stops]})
