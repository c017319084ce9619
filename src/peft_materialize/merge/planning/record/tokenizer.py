"""Checks that the output's tokenizer gives the tokens that the trainer's did."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from peft_materialize.common.errors import MaterializeError, library_errors
from peft_materialize.common.files.digests import digest_of, sha256_of
from peft_materialize.common.files.memo import Memo
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.side_files import is_tokenizer_file
from peft_materialize.merge.inputs.adapters.record import TrainerRecord, encode
from peft_materialize.merge.inputs.tokenizer import MEMO_FOLDER, SideFiles, has_vocabulary

_TOKENS = Memo(MEMO_FOLDER, "tokens", list[list[int]])


def check_tokenizer(record: TrainerRecord, side_files: SideFiles, size: int, trusts_code: bool) -> Iterator[Finding]:
    """Yield a finding unless the record's texts get the recorded tokens. The output's embedding has `size` rows."""
    recorded = {sample.text: sample.tokens for sample in record.samples if sample.text}
    if not recorded or not has_vocabulary(side_files):
        return
    try:
        ours = _tokens(list(recorded), side_files, size, trusts_code)
    except MaterializeError as error:
        yield finding("tokenizer-unchecked", error.message)
        return
    differing = [text for text, tokens in zip(recorded, ours, strict=True) if tokens != recorded[text]]
    if differing:
        message = f"the output's tokenizer is not the trainer's: it has other tokens for {differing[0]!r:.60}"
        yield finding("tokenizer-differs", message)


def _tokens(texts: list[str], side_files: SideFiles, size: int, trusts_code: bool) -> list[list[int]]:
    """Tokenize the texts. The result is remembered, since a run has one tokenizer and loading it takes seconds."""
    import importlib.metadata  # slow to import

    files = {
        name: file
        for name, file in side_files.items()
        if "/" not in name and (is_tokenizer_file(name) or name == "config.json" or name.endswith(".py"))
    }
    digests = {name: sha256_of(file) for name, file in files.items()}
    key = digest_of(["tokens", texts, size, digests, trusts_code, importlib.metadata.version("transformers")])
    return _TOKENS.recall_or_compute(key, lambda: _tokenize(texts, files, size, trusts_code))


def _tokenize(texts: list[str], files: SideFiles, size: int, trusts_code: bool) -> list[list[int]]:
    from transformers import AutoTokenizer

    from peft_materialize.formats.architecture.quiet import quiet_transformers

    with tempfile.TemporaryDirectory() as folder, quiet_transformers():
        for name, file in files.items():
            Path(folder, name).write_bytes(file if isinstance(file, bytes) else file.read(0, file.size))
        with library_errors("the output's tokenizer cannot be loaded, to compare it with the trainer's", ""):
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts_code)
            return [encode(tokenizer, text, size) for text in texts]
