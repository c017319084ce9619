"""Whether the tokenizer and the embeddings go together."""

from collections.abc import Iterator, Sequence

from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.side_files import TEMPLATE, side_object
from peft_materialize.common.units import counted
from peft_materialize.formats.architecture.configs import Config, text_settings
from peft_materialize.formats.architecture.layout import Layout
from peft_materialize.merge.inputs.adapters.files import AdapterFiles
from peft_materialize.merge.inputs.base import Base
from peft_materialize.merge.inputs.tokenizer import (
    SETTINGS,
    TOKENIZER,
    SideFiles,
    added_tokens,
    has_vocabulary,
    special_token,
    tokenizer_size,
    vocabulary,
)


def tokens_without_rows(trained: AdapterFiles | Base, base: Base, layout: Layout) -> Iterator[Finding]:
    """A padding token is often added and never used. Some bases' own tokenizers have ids without rows too."""
    size = tokenizer_size(trained.side_files)
    shape = layout.shapes.get(f"{layout.input_embedding}.weight")
    if not shape or not size or size <= shape[0] or size <= (tokenizer_size(base.side_files) or 0):
        return
    message = f"the tokenizer of {trained.label} has {size} tokens, and the model rows for {shape[0]}"
    known = vocabulary(base.side_files)
    ids = vocabulary(trained.side_files) or side_object(trained.side_files, "added_tokens.json")
    extra = [token for token, index in ids.items() if isinstance(index, int) and index >= shape[0]]
    templates, end = _chat_templates(trained.side_files), special_token(trained.side_files, "eos_token")
    if needed := [token for token in extra if token not in known and (token == end or token in templates)]:
        role = "the end token" if needed[0] == end else "in the chat template"
        yield finding("token-without-row", f"{message}: {needed[0]!r} is {role}, and has no row")
    elif extra != [special_token(trained.side_files, "pad_token")]:  # the output pads with another token
        yield finding("unusable-tokens", f"{message}: the rest cannot be used")


def _chat_templates(files: SideFiles) -> str:
    """The text of all of them, to search."""
    own = [file for name, file in files.items() if TEMPLATE.fullmatch(name)]
    contents = (file if isinstance(file, bytes) else file.read(0, file.size) for file in own)
    return b"".join(contents).decode(errors="replace") or str(side_object(files, SETTINGS).get("chat_template"))


def rows_without_tokens(trained: Sequence[AdapterFiles | Base], base: Base, config: Config) -> Iterator[Finding]:
    """The rows may be padding. A run that saved its tokenizer leaves no doubt either way."""
    before, after = (text_settings(one).get("vocab_size") for one in (base.config, config))
    if not (before and after and after > before) or any(has_vocabulary(one.side_files) for one in trained):
        return
    if has_vocabulary(base.side_files) and (tokenizer_size(base.side_files) or 0) <= before:
        yield finding(
            "rows-without-tokens",
            f"{trained[-1].label} has {counted(after - before, 'embedding row')} more than the base, but no "
            "tokenizer, so the output has no tokens for them",
        )


def lost_tokens(adapters: Sequence[AdapterFiles]) -> Iterator[Finding]:
    """The output has the last tokenizer that was saved."""
    holders = [files for files in adapters if TOKENIZER in files.side_files]
    for files in holders[:-1]:
        last = holders[-1]
        # A token may have been made special in one run, and be a plain one with the same id in the other.
        if unlike := added_tokens(files.side_files).items() - added_tokens(last.side_files).items():
            ids = vocabulary(last.side_files)
            if lost := sorted((index, token) for index, token in unlike if ids.get(token) != index):
                yield finding(
                    "token-ids-differ",
                    f"{files.label} was trained with {lost[0][1]!r} as token {lost[0][0]}, which it is not in the "
                    f"output's tokenizer, that of {last.label}",
                )


def blended_tokenizers(first: SideFiles, second: SideFiles) -> Iterator[Finding]:
    ours, theirs = ({index: token for token, index in vocabulary(files).items()} for files in (first, second))
    if differing := sorted(index for index in ours.keys() & theirs.keys() if ours[index] != theirs[index]):
        index = differing[0]
        yield finding(
            "token-ids-differ",
            f"the tokenizers disagree on {counted(len(differing), 'id')}, so rows of different tokens are blended: "
            f"{index} is {ours[index]!r} in A and {theirs[index]!r} in B. The output has A's tokenizer",
        )
    elif ours and (extra := sorted(theirs.keys() - ours.keys())):
        lacking = f"{counted(len(extra), 'token')} of B's, from {theirs[extra[0]]!r}"
        yield finding("blend-extras", f"A's tokenizer is kept, and lacks {lacking}")
