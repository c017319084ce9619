"""What a merge needs to know of a tokenizer. Its file can take 30 MB, so only the parts in question are parsed."""

import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct

from peft_materialize.common.errors import library_errors
from peft_materialize.common.files.cache_folder import recall, remember
from peft_materialize.common.files.digests import InputFile, digest_of, sha256_of
from peft_materialize.common.files.spliced import Splice, spliced
from peft_materialize.common.locations.side_files import TEMPLATE, VOCABULARY, is_tokenizer_file, loadable, side_object

Side = Mapping[str, InputFile | bytes]
TOKENIZER, SETTINGS = "tokenizer.json", "tokenizer_config.json"
NOTES = "tokenizers-v1"
_LIMITS = ("truncation", "padding")


class _AddedToken(Struct):
    id: int
    content: str


class _Model(Struct):
    vocab: dict[str, int] | list[tuple[str, float]]  # a unigram model lists its pieces and their scores


class _Additions(Struct):
    added_tokens: list[_AddedToken]


class _Definition(_Additions):
    model: _Model


def _content(file: InputFile | bytes, name: str = TOKENIZER) -> bytes:
    plain = loadable(name, file)
    return plain if isinstance(plain, bytes) else plain.read(0, plain.size)


def has_vocabulary(files: Side) -> bool:
    return any(map(VOCABULARY.fullmatch, files))


def has_template(files: Side) -> bool:
    return any(map(TEMPLATE.fullmatch, files)) or bool(side_object(files, SETTINGS).get("chat_template"))


def vocabulary(files: Side) -> dict[str, int]:
    """Each token's id. Empty if there is no tokenizer.json, or it is of a kind that has no such table."""
    try:
        definition = msgspec.json.decode(_content(files.get(TOKENIZER, b"")), type=_Definition)
    except msgspec.DecodeError:
        return {}
    pieces = definition.model.vocab
    ids = pieces if isinstance(pieces, dict) else {piece: index for index, (piece, _) in enumerate(pieces)}
    return ids | {token.content: token.id for token in definition.added_tokens}


def _remembered(files: Side, question: str, answer: Callable[[], Any]) -> Any:
    """A run's checkpoints all have one tokenizer.json, so it is parsed for the first alone."""
    file = files.get(TOKENIZER)
    if not isinstance(file, InputFile) or file.size < 1 << 20:
        return answer()
    note = digest_of([sha256_of(file), question])
    if (found := recall(NOTES, note)) is None or "answer" not in found:
        remember(NOTES, note, found := {"answer": answer()})
    return found["answer"]


def tokenizer_size(files: Side) -> int | None:
    """The highest token id, plus one. None if the files do not say."""
    if TOKENIZER in files:
        return int(_remembered(files, "size", lambda: max(vocabulary(files).values(), default=-1) + 1)) or None
    added = [index for index in side_object(files, "added_tokens.json").values() if isinstance(index, int)]
    return max(added, default=-1) + 1 or None


def added_tokens(files: Side) -> dict[int, str]:
    """By id. Empty if there is no tokenizer.json."""

    def read() -> list[tuple[int, str]]:
        try:
            tokens = msgspec.json.decode(_content(files.get(TOKENIZER, b"")), type=_Additions).added_tokens
        except msgspec.DecodeError:
            return []
        return [(token.id, token.content) for token in tokens]

    return dict(_remembered(files, "added tokens", read))


def special_token(files: Side, role: str) -> str | None:
    """`role` is eos_token or pad_token."""
    token = side_object(files, SETTINGS).get(role)
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def token_id(files: Side, token: str | None) -> int | None:
    """None if the files do not say."""
    if token is None:
        return None
    added = side_object(files, SETTINGS).get("added_tokens_decoder")
    for index, entry in added.items() if isinstance(added, dict) else ():
        if isinstance(entry, dict) and entry.get("content") == token and index.isdigit():
            return int(index)
    found: int | None = _remembered(files, f"id of {token}", lambda: vocabulary(files).get(token))
    return found


def _limits(files: Side) -> dict[str, Any]:
    """The settings of each limit that is on, and where in the file they start and stop."""

    def read() -> dict[str, Any]:
        content = _content(files.get(TOKENIZER, b""))
        try:
            parts = msgspec.json.decode(content, type=dict[str, Raw])
        except msgspec.DecodeError:
            return {}
        found = {}
        for name in _LIMITS:
            text = bytes(parts.get(name, b"null"))
            if isinstance(settings := json.loads(text), dict) and settings:
                start = content.index(text)
                found[name] = {"settings": settings, "start": start, "stop": start + len(text)}
        return found

    return dict(_remembered(files, "limits and their places", read))


def without_training_limits(files: Side, base: Side) -> dict[str, InputFile | bytes]:
    """A new tokenizer.json, if it still has the truncation or padding of training's last batch, which cuts prompts."""
    if files.get(TOKENIZER) is base.get(TOKENIZER):
        return {}
    splices = [
        Splice(limit["start"], limit["stop"], b"null")
        for name, limit in _limits(files).items()
        if limit["settings"] != _limits(base).get(name, {}).get("settings")
    ]
    return {TOKENIZER: spliced(loadable(TOKENIZER, files[TOKENIZER]), splices)} if splices else {}


def with_added_tokens(files: Side, tokens: Sequence[str], trust_remote_code: bool) -> dict[str, InputFile | bytes]:
    """The side files once transformers has added special tokens, at the ids that it gave them in training."""
    from transformers import AutoTokenizer

    from peft_materialize.formats.architecture.quiet import building

    own = {name: file for name, file in files.items() if is_tokenizer_file(name) and not TEMPLATE.fullmatch(name)}
    with tempfile.TemporaryDirectory() as folder, building():
        for name in [*own, "config.json"]:
            Path(folder, name).write_bytes(_content(files[name], name))
        with library_errors(f"cannot add {tokens[0]} to the tokenizer", "save the run's tokenizer beside the adapter"):
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
            if not tokenizer.add_tokens(list(tokens), special_tokens=True):
                return dict(files)
            saved = tokenizer.save_pretrained(Path(folder, "saved"), save_jinja_files=False)
        new = {path.name: path.read_bytes() for path in map(Path, saved) if path.is_file()}
    return {name: file for name, file in files.items() if name != "added_tokens.json"} | new
