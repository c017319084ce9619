"""A model's tokenizer, in GGUF's terms."""

import json
import re
from typing import Any

import gguf

from peft_materialize.common.errors import MaterializeError, library_errors
from peft_materialize.common.files.text import INDEX_LIMIT
from peft_materialize.merge.inputs.base import Base

from .architecture import CONVERTER

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|"
# How a tokenizer splits text -> llama.cpp's name for that.
_PRE_TOKENIZERS = {
    ("bytes and words",): "gpt-2",
    ("digits", "bytes and words"): "smollm",
    (_CONTRACTIONS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES, "bytes"): "llama-bpe",
    (_CONTRACTIONS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES, "bytes"): "qwen2",
    (_CASED_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES, "bytes"): "tekken",
}  # fmt: skip


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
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


def _kind(definition: dict[str, Any], label: str) -> str | None:
    """llama.cpp's pre-tokenizer, or None for a SentencePiece vocabulary."""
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
        CONVERTER,
    )


def add_vocabulary(writer: Any, base: Base, size: int) -> None:
    from transformers import AutoTokenizer

    with library_errors(f"cannot load the tokenizer of {base.label}", "the folder needs its tokenizer files"):
        tokenizer = AutoTokenizer.from_pretrained(base.label, trust_remote_code=False)
        file = base.side_files.get("tokenizer.json")
        definition = file.read_object(INDEX_LIMIT) if file else json.loads(tokenizer.backend_tokenizer.to_str())
        kind = _kind(definition, base.label)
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
        if kind is None and index == tokenizer.unk_token_id:
            return int(types.UNKNOWN)
        if index in added:
            return int(types.CONTROL if added[index].special else types.USER_DEFINED)
        return int(types.BYTE if kind is None and re.fullmatch(r"<0x[0-9A-F]{2}>", by_id[index]) else types.NORMAL)

    writer.add_tokenizer_model("gpt2" if kind else "llama")
    writer.add_tokenizer_pre(kind or "default")
    writer.add_token_list(tokens)
    writer.add_token_types(list(map(token_type, range(size))))
    if kind:
        writer.add_token_merges([" ".join(pair) for pair in merges])
    else:  # llama.cpp joins the pair with the highest score first, as BPE does the earliest merge
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
    _add_special_tokens(writer, tokenizer, base)


def _add_special_tokens(writer: Any, tokenizer: Any, base: Base) -> None:
    settings = base.side_files.get("generation_config.json")
    stops = (settings.read_object() if settings else {}).get("eos_token_id", base.config.get("eos_token_id"))
    stops = [tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])]
    stops = [index for index in dict.fromkeys(stops) if index is not None]
    for add, index in zip(
        (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False
    ):
        add(index)
    bos = base.config.get("bos_token_id") if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    for add, index in (
        (writer.add_bos_token_id, bos),
        (writer.add_unk_token_id, tokenizer.unk_token_id),
        (writer.add_pad_token_id, tokenizer.pad_token_id),
    ):
        if index is not None:
            add(index)
    framed, bare = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (True, False))
    writer.add_add_bos_token(framed[:1] != bare[:1])
    writer.add_add_eos_token(framed[-1:] != bare[-1:])
    if isinstance(template := tokenizer.chat_template, dict):
        writer.add_chat_template([{"name": name, "template": text} for name, text in template.items()])
    elif template:
        writer.add_chat_template(template)
