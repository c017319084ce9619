"""Which files travel with the weights."""

import json
import re
from collections.abc import Container, Mapping
from typing import Any

from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.files.publish import MANIFEST
from peft_materialize.common.files.text import INDEX_LIMIT, decode, parse_object

from .location import Location

_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|gguf|ggml|h5|msgpack|onnx|onnx_data|ot|npz|npy|pkl|tflite|distcp|nemo|pb)"
    r"(\.index(\.\w+)?\.json)?|adapter_config\.json"
)
_TRAINING = re.compile(
    r"trainer_state\.json|trainer_log\.jsonl|(all|train|eval|test)_results\.json|latest|zero_to_fp32\.py"
    r"|events\.out\..*|quant(ize|ization)?_config\.json|.*\.(log|lock|tmp|incomplete|zip|tar|gz)"
)
VOCABULARY = re.compile(r"tokenizer\.json|tekken\.json|vocab\.(json|txt)|merges\.txt|.*\.(model(\.v\d+)?|spm|tiktoken)")
_TOKENIZER = re.compile(r"(tokenizer_config|special_tokens_map|added_tokens)\.json|tokenization_.*\.py")
TEMPLATE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/.*")
_SETTINGS = re.compile(r"(generation|processor|(video_)?preprocessor)_config\.json")
_SIDE_FOLDERS = re.compile(r"additional_chat_templates|\w*tokenizer|\d+_(Pooling|Normalize|Dense)")
# Weights that loaders need beside the model's own: an omni model's voices, and the parts in its side folders.
_COMPANIONS = re.compile(r"spk_dict\.pt|.*/(pytorch_)?model[^/]*\.(safetensors|bin)(\.index\.json)?")
_COPIES_AND_STATE = re.compile(
    r"((pytorch_|tf_|flax_|rust_)?model|consolidated|adapter|optimizer|scheduler|rng_state|scaler|training_args).*"
    r"|.*\.(gguf|ggml|h5|msgpack|onnx|onnx_data|ot|tflite|distcp|nemo|pb)"
)


def holds_weights(name: str) -> bool:
    """Whether a loader might take this file for weights or for an adapter."""
    return bool(_WEIGHTS.fullmatch(name))


def is_tokenizer_file(name: str) -> bool:
    return any(kind.fullmatch(name) for kind in (VOCABULARY, _TOKENIZER, TEMPLATE))


def is_usual_model_file(name: str) -> bool:
    return name == "config.json" or is_tokenizer_file(name) or bool(_SETTINGS.fullmatch(name))


def base_side_names(base: Location) -> list[str]:
    """Everything but weights and training state. Processors have too many file names for a list of what to keep."""
    names = base.names()
    for folder in filter(_SIDE_FOLDERS.fullmatch, base.subfolders()):
        names += base.names(folder)
    if MANIFEST in names and isinstance(listed := base.open(MANIFEST).read_object(INDEX_LIMIT).get("files"), dict):
        names = [name for name in names if name in listed or is_usual_model_file(name)]  # not a harness's results
    return [
        name
        for name in names
        if _COMPANIONS.fullmatch(name)
        or not (name.startswith(".") or name == MANIFEST or holds_weights(name) or _TRAINING.fullmatch(name))
    ]


def unexplained_weights(base: Location, used: Container[str]) -> list[str]:
    """Files that are left behind, and are not plainly a second copy of the model or its training state."""
    others = (name for name in base.names() if name not in used and name[0] != ".")
    return [name for name in others if holds_weights(name) and not _COPIES_AND_STATE.fullmatch(name)]


def adapter_side_files(adapter: Location, subfolder: str) -> dict[str, InputFile]:
    prefix = f"{subfolder}/" if subfolder else ""
    names = adapter.names(subfolder) + adapter.names(prefix + "additional_chat_templates")
    return {
        short: adapter.open(name)
        for name in names
        if (short := name.removeprefix(prefix)) != "config.json" and short[0] != "." and is_usual_model_file(short)
    }


def loadable(name: str, file: InputFile | bytes) -> InputFile | bytes:
    """The file itself, unless an editor saved it as other than plain UTF-8, which transformers and vLLM cannot read."""
    if isinstance(file, bytes) or not name.endswith((".json", ".jinja")):
        return file
    is_plain = json.detect_encoding(file.read(0, min(file.size, 4))) == "utf-8"
    return file if is_plain else decode(file.read(0, file.size), file.label).encode()


def side_object(files: Mapping[str, InputFile | bytes], name: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    file = files.get(name, b"{}")
    return parse_object(file, name) if isinstance(file, bytes) else file.read_object(INDEX_LIMIT)
