"""The names that loaders give to a model's files, and how to read the small ones.

A side file is any file of a model apart from its weights: the config, the tokenizer, the chat template and so on.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.files.text import INDEX_LIMIT, decode, parse_object

CARD = "README.md"
_LICENCE = re.compile(
    r"(?i)((model[-_])?licen[sc]e([-_](model|code|weights|apache|mit))?|notice|copying|use_policy)(\.(md|txt|pdf))?"
)
_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|gguf|ggml|h5|msgpack|onnx|onnx_data|ot|npz|npy|pkl|tflite|distcp|nemo|pb)"
    r"(\.index(\.\w+)?\.json)?|adapter_config\.json"
)
VOCABULARY = re.compile(
    r"tokenizer\.json|tekken\.json|vocab\.(json|txt)|merges\.txt|(source|target)\.spm|[\w.-]+\.tiktoken"
    r"|(tokenizer|spiece|sentencepiece(\.bpe)?|spm(_char)?|tiktoken)\.model(\.v\d+\w*)?"
)
# The second and third lines are files that only a few of transformers' tokenizers have, beside their vocabulary.
_TOKENIZER = re.compile(
    r"(tokenizer_config|special_tokens_map|added_tokens)\.json|tokenization_\w+\.py"
    r"|(normalizer|emoji|byte_maps|word_shape|word_pronunciation|(entity|target)_vocab|vocab-src|vocab-tgt)\.json"
    r"|bpe\.codes|dict\.txt|prophetnet\.tokenizer"
)
TEMPLATE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/[^/.][^/]*\.jinja")
PROCESSOR = re.compile(r"(processor|(video_)?preprocessor)_config\.json")
GENERATION_CONFIG = "generation_config.json"


def holds_weights(name: str) -> bool:
    """Return whether a loader might take this file for weights or for an adapter."""
    return bool(_WEIGHTS.fullmatch(name))


def is_card_or_licence(name: str) -> bool:
    """Return whether a file is for people. Such a file travels with a model, and is no part of its identity."""
    return name == CARD or bool(_LICENCE.fullmatch(name))


def is_tokenizer_file(name: str) -> bool:
    """Return whether a file belongs to the tokenizer or to its chat template."""
    return any(kind.fullmatch(name) for kind in (VOCABULARY, _TOKENIZER, TEMPLATE))


def is_usual_model_file(name: str) -> bool:
    """Return whether `save_pretrained` of a model, a tokenizer or a processor writes a side file by this name."""
    return name in ("config.json", GENERATION_CONFIG) or is_tokenizer_file(name) or bool(PROCESSOR.fullmatch(name))


def loadable(name: str, file: InputFile | bytes) -> InputFile | bytes:
    """Return the file itself, or its text as plain UTF-8 if an editor saved it in a form that loaders cannot read."""
    if isinstance(file, bytes) or not name.endswith((".json", ".jinja")):
        return file
    start = file.read(0, min(file.size, 4))
    if json.detect_encoding(start) == "utf-8":
        return file
    return decode(file.read(0, file.size), file.label).encode()


def side_object(files: Mapping[str, InputFile | bytes], name: str) -> dict[str, Any]:
    """Parse one of the side files as a JSON object. The result is empty if there is no such file."""
    file = files.get(name, b"{}")
    if isinstance(file, bytes):
        return parse_object(file, name)
    return file.read_object(INDEX_LIMIT)
