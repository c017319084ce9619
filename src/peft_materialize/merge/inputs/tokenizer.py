"""What a merge needs to know of a tokenizer. Its file can take 30 MB, so only the parts in question are parsed."""

import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct

from peft_materialize.common.errors import library_errors
from peft_materialize.common.files.digests import InputFile, digest_of, sha256_of
from peft_materialize.common.files.memo import Memo
from peft_materialize.common.files.spliced import Splice, spliced
from peft_materialize.common.locations.side_files import (
    PROCESSOR,
    TEMPLATE,
    VOCABULARY,
    is_tokenizer_file,
    loadable,
    side_object,
)

# Side files by name. One that a merge has rewritten is given as its bytes.
SideFiles = Mapping[str, InputFile | bytes]
TOKENIZER = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
JINJA = "chat_template.jinja"
MEMO_FOLDER = "tokenizers-v1"
_ANSWERS: Memo[Any] = Memo(MEMO_FOLDER, "answer", object)
_REMEMBERED_FROM = 1 << 20  # bytes
_TRAINING_LIMITS = ("truncation", "padding")
_SPECIAL_ROLES = ("bos_token", "eos_token", "pad_token")


class _AddedToken(Struct):
    id: int
    content: str
    special: bool = False


class _Model(Struct):
    vocab: dict[str, int] | list[tuple[str, float]]  # a unigram model lists its pieces and their scores


class _Additions(Struct):
    added_tokens: list[_AddedToken]


class _Definition(_Additions):
    model: _Model


def content_of(files: SideFiles, name: str) -> bytes:
    """Return a side file's bytes as a loader can read them. The result is empty if there is no such file."""
    plain = loadable(name, files.get(name, b""))
    return plain if isinstance(plain, bytes) else plain.read(0, plain.size)


def has_vocabulary(files: SideFiles) -> bool:
    """Return whether the files include a tokenizer's vocabulary, and not only its settings."""
    return any(map(VOCABULARY.fullmatch, files))


def has_template(files: SideFiles) -> bool:
    """Return whether the files include a chat template, in any of the places where one is saved."""
    return any(map(TEMPLATE.fullmatch, files)) or bool(side_object(files, SETTINGS).get("chat_template"))


def chat_template(files: SideFiles) -> Any:
    """Return the template that the tokenizer would load: a text, a list of named texts, or None."""
    if JINJA in files:
        return content_of(files, JINJA).decode(errors="replace")
    return side_object(files, SETTINGS).get("chat_template")


def vocabulary(files: SideFiles) -> dict[str, int]:
    """Return each token's id. The result is empty if there is no tokenizer.json that has such a table."""
    try:
        definition = msgspec.json.decode(content_of(files, TOKENIZER), type=_Definition)
    except msgspec.DecodeError:
        return {}
    pieces = definition.model.vocab
    ids = pieces if isinstance(pieces, dict) else {piece: index for index, (piece, _) in enumerate(pieces)}
    return ids | {token.content: token.id for token in definition.added_tokens}


def _remembered(files: SideFiles, question: str, answer: Callable[[], Any]) -> Any:
    """Answer a question about tokenizer.json. A run's checkpoints share that file, so it is parsed for one alone."""
    file = files.get(TOKENIZER)
    if not isinstance(file, InputFile) or file.size < _REMEMBERED_FROM:
        return answer()
    file.recall_digest()
    return _ANSWERS.recall_or_compute(digest_of([sha256_of(file), question]), answer)


def tokenizer_size(files: SideFiles) -> int | None:
    """Return the highest token id plus one, or None if the files do not say."""
    if TOKENIZER in files:
        size = _remembered(files, "size", lambda: max(vocabulary(files).values(), default=-1) + 1)
    else:
        added = [index for index in side_object(files, "added_tokens.json").values() if isinstance(index, int)]
        size = max(added, default=-1) + 1
    return int(size) or None


def _added_tokens(files: SideFiles) -> list[_AddedToken]:
    try:
        return msgspec.json.decode(content_of(files, TOKENIZER), type=_Additions).added_tokens
    except msgspec.DecodeError:
        return []


def added_tokens(files: SideFiles) -> dict[int, str]:
    """Return the added tokens by id. The result is empty if there is no tokenizer.json."""
    return dict(
        _remembered(files, "added tokens", lambda: [(token.id, token.content) for token in _added_tokens(files)])
    )


def special_tokens(files: SideFiles) -> dict[str, int]:
    """Return the id of each special token."""

    def read() -> dict[str, int]:
        return {token.content: token.id for token in _added_tokens(files) if token.special}

    listed = side_object(files, SETTINGS).get("added_tokens_decoder")
    if TOKENIZER in files or not isinstance(listed, dict):
        return dict(_remembered(files, "special tokens", read))
    entries = {index: entry for index, entry in listed.items() if index.isdigit() and isinstance(entry, dict)}
    return {str(entry.get("content")): int(index) for index, entry in entries.items() if entry.get("special")}


def special_token(files: SideFiles, role: str) -> str | None:
    """Return the text of a token such as `eos_token` or `pad_token`, if the tokenizer's settings name one."""
    token = side_object(files, SETTINGS).get(role)
    if isinstance(token, dict):
        token = token.get("content")
    return token if isinstance(token, str) else None


def token_id(files: SideFiles, token: str | None) -> int | None:
    """Return a token's id, or None if the files do not say."""
    if token is None:
        return None
    listed = side_object(files, SETTINGS).get("added_tokens_decoder")
    if isinstance(listed, dict):
        for index, entry in listed.items():
            if isinstance(entry, dict) and entry.get("content") == token and index.isdigit():
                return int(index)
    found: int | None = _remembered(files, f"id of {token}", lambda: vocabulary(files).get(token))
    return found


def tokenizes_alike(first: SideFiles, second: SideFiles) -> bool:
    """Return whether two sets of files have the same tokens, template and processor, however they were saved."""
    return _behaviour(first) == _behaviour(second)


def _behaviour(files: SideFiles) -> list[Any]:
    if TOKENIZER in files:
        tokens = _remembered(files, "digest of the vocabulary", lambda: digest_of(vocabulary(files)))
    else:
        tokens = {name: sha256_of(file) for name, file in files.items() if VOCABULARY.fullmatch(name)}
    special = [special_token(files, role) for role in _SPECIAL_ROLES]
    processor = {name: side_object(files, name) for name in files if PROCESSOR.fullmatch(name)}
    return [tokens, special, chat_template(files), processor]


def _training_limits(files: SideFiles) -> dict[str, Any]:
    """Return the settings of truncation and padding, where they are on, and the place of each in tokenizer.json."""

    def read() -> dict[str, Any]:
        content = content_of(files, TOKENIZER)
        try:
            parts = msgspec.json.decode(content, type=dict[str, Raw])
        except msgspec.DecodeError:
            return {}
        found = {}
        for name in _TRAINING_LIMITS:
            text = bytes(parts.get(name, b"null"))
            settings = json.loads(text)
            if isinstance(settings, dict) and settings:
                start = content.index(text)
                found[name] = {"settings": settings, "start": start, "stop": start + len(text)}
        return found

    return dict(_remembered(files, "limits and their places", read))


def without_training_limits(files: SideFiles, base: SideFiles) -> dict[str, InputFile | bytes]:
    """Return a new tokenizer.json if this one has the truncation or padding of training, which would cut prompts."""
    if files.get(TOKENIZER) is base.get(TOKENIZER):
        return {}
    splices = [
        Splice(limit["start"], limit["stop"], b"null")
        for name, limit in _training_limits(files).items()
        if limit["settings"] != _training_limits(base).get(name, {}).get("settings")
    ]
    if not splices:
        return {}
    return {TOKENIZER: spliced(loadable(TOKENIZER, files[TOKENIZER]), splices)}


def with_added_tokens(files: SideFiles, tokens: Sequence[str], trust_remote_code: bool) -> dict[str, InputFile | bytes]:
    """Return the side files once transformers has added special tokens, at the ids that it gave them in training."""
    from transformers import AutoTokenizer

    from peft_materialize.formats.architecture.quiet import quiet_transformers

    names = [name for name in files if is_tokenizer_file(name) and not TEMPLATE.fullmatch(name)]
    with tempfile.TemporaryDirectory() as folder, quiet_transformers():
        for name in [*names, "config.json"]:
            Path(folder, name).write_bytes(content_of(files, name))
        with library_errors(f"cannot add {tokens[0]} to the tokenizer", "save the run's tokenizer beside the adapter"):
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
            if not tokenizer.add_tokens(list(tokens), special_tokens=True):
                return dict(files)
            saved = tokenizer.save_pretrained(Path(folder, "saved"), save_jinja_files=False)
        rewritten = {path.name: path.read_bytes() for path in map(Path, saved) if path.is_file()}
    return {name: file for name, file in files.items() if name != "added_tokens.json"} | rewritten
