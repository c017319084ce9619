"""Writes a model's tokenizer as GGUF metadata, and refuses one that llama.cpp would run differently."""

import json
import re
from typing import Any

import gguf

from peft_materialize.common.errors import MaterializeError, library_errors
from peft_materialize.common.files.text import INDEX_LIMIT
from peft_materialize.merge.inputs.base import Base

from .architecture import CONVERTER_HINT

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|"
# llama.cpp's name for each way of splitting text. A key lists the pre-tokenizer's steps, as `_describe` gives them.
_PRE_TOKENIZERS = {
    ("bytes and words",): "gpt-2",
    ("digits", "bytes and words"): "smollm",
    (_CONTRACTIONS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES, "bytes"): "llama-bpe",
    (_CONTRACTIONS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES, "bytes"): "qwen2",
    (_CASED_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES, "bytes"): "tekken",
}  # fmt: skip


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Flatten a pre-tokenizer or a normalizer of tokenizer.json into a list of steps."""
    if part and part["type"] == "Sequence":
        return [step for inner in part.get("pretokenizers", part.get("normalizers", [])) for step in _steps(inner)]
    return [part] if part else []


def _describe(step: dict[str, Any]) -> str:
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return "bytes and words" if step.get("use_regex", True) else "bytes"
    if step["type"] == "Digits" and step.get("individual_digits"):
        return "digits"
    if step["type"] == "Split" and step.get("behavior") == "Isolated" and not step.get("invert"):
        return str(step["pattern"].get("Regex", step["pattern"]))
    return str(step["type"])


def _pre_tokenizer_name(definition: dict[str, Any], label: str) -> str | None:
    """Return llama.cpp's name for a byte-level BPE's pre-tokenizer, or None for a SentencePiece vocabulary."""
    model = definition["model"]
    splits = tuple(map(_describe, _steps(definition.get("pre_tokenizer"))))
    normalizers = {step["type"] for step in _steps(definition.get("normalizer"))}
    if model.get("type", "BPE") == "BPE":
        if model.get("byte_fallback") and splits in ((), ("Metaspace",)) and normalizers <= {"Prepend", "Replace"}:
            return None
        if splits in _PRE_TOKENIZERS and normalizers <= {"NFC"}:
            return _PRE_TOKENIZERS[splits]
    raise MaterializeError(
        f"{label}: unknown pre-tokenizer: {model.get('type')} with {' then '.join((*normalizers, *splits)) or 'none'}",
        CONVERTER_HINT,
    )


def add_vocabulary(writer: Any, base: Base, size: int) -> None:
    """Add the model's tokenizer to a `GGUFWriter`, padded to the embedding's `size` rows."""
    from transformers import AutoTokenizer

    with library_errors(f"cannot load the tokenizer of {base.label}", "the folder needs its tokenizer files"):
        tokenizer = AutoTokenizer.from_pretrained(base.label, trust_remote_code=False)
        file = base.side_files.get("tokenizer.json")
        definition = file.read_object(INDEX_LIMIT) if file else json.loads(tokenizer.backend_tokenizer.to_str())
        pre_tokenizer = _pre_tokenizer_name(definition, base.label)
    is_sentencepiece = pre_tokenizer is None
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in definition["model"]["merges"]]
    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    if max(by_id) >= size:
        raise MaterializeError(f"{base.label}: its tokenizer has ids past the model's {size} rows", "resize the model")
    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(size)]
    added = tokenizer.added_tokens_decoder

    def token_type(index: int) -> int:
        types = gguf.TokenType
        if index not in by_id:
            return int(types.UNUSED)
        if is_sentencepiece and index == tokenizer.unk_token_id:
            return int(types.UNKNOWN)
        if index in added:
            return int(types.CONTROL if added[index].special else types.USER_DEFINED)
        if is_sentencepiece and re.fullmatch(r"<0x[0-9A-F]{2}>", by_id[index]):
            return int(types.BYTE)
        return int(types.NORMAL)

    writer.add_tokenizer_model("llama" if is_sentencepiece else "gpt2")
    writer.add_tokenizer_pre(pre_tokenizer or "default")
    writer.add_token_list(tokens)
    writer.add_token_types(list(map(token_type, range(size))))
    if is_sentencepiece:
        # llama.cpp joins the pair with the highest score first, so the earliest merge gets the highest score.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
    else:
        writer.add_token_merges([" ".join(pair) for pair in merges])
    _add_special_tokens(writer, tokenizer, base)


def _stop_token_ids(tokenizer: Any, base: Base) -> list[int]:
    """Return the ids at which generation stops, starting with the tokenizer's own end token."""
    file = base.side_files.get("generation_config.json")
    generation_config = file.read_object() if file else {}
    stated = generation_config.get("eos_token_id", base.config.get("eos_token_id"))
    if not isinstance(stated, list):
        stated = [stated]
    return [index for index in dict.fromkeys([tokenizer.eos_token_id, *stated]) if index is not None]


def _add_special_tokens(writer: Any, tokenizer: Any, base: Base) -> None:
    # GGUF has room for three stop tokens.
    stop_token_fields = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, index in zip(stop_token_fields, _stop_token_ids(tokenizer, base), strict=False):
        add(index)
    bos = base.config.get("bos_token_id") if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    for add, token_id in (
        (writer.add_bos_token_id, bos),
        (writer.add_unk_token_id, tokenizer.unk_token_id),
        (writer.add_pad_token_id, tokenizer.pad_token_id),
    ):
        if token_id is not None:
            add(token_id)
    framed = tokenizer("a", add_special_tokens=True)["input_ids"]
    bare = tokenizer("a", add_special_tokens=False)["input_ids"]
    writer.add_add_bos_token(framed[:1] != bare[:1])
    writer.add_add_eos_token(framed[-1:] != bare[-1:])
    template = tokenizer.chat_template
    if isinstance(template, dict):
        writer.add_chat_template([{"name": name, "template": text} for name, text in template.items()])
    elif template:
        writer.add_chat_template(template)
