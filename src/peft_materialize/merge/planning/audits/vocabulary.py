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
    content_of,
    has_vocabulary,
    special_token,
    tokenizer_size,
    vocabulary,
)


def tokens_without_rows(trained: AdapterFiles | Base, base: Base, layout: Layout) -> Iterator[Finding]:
    """Name the run's new tokens that the embedding has no rows for. Some bases' own tokenizers have such ids too."""
    size = tokenizer_size(trained.side_files)
    shape = layout.shapes.get(f"{layout.input_embedding}.weight")
    if not shape or not size or size <= shape[0] or size <= (tokenizer_size(base.side_files) or 0):
        return
    message = f"the tokenizer of {trained.label} has {size} tokens, and the model rows for {shape[0]}"
    of_base = vocabulary(base.side_files)
    ids = vocabulary(trained.side_files) or side_object(trained.side_files, "added_tokens.json")
    without_row = [token for token, index in ids.items() if isinstance(index, int) and index >= shape[0]]
    templates = _chat_templates(trained.side_files)
    end_token = special_token(trained.side_files, "eos_token")
    needed = [token for token in without_row if token not in of_base and (token == end_token or token in templates)]
    if needed:
        role = "the end token" if needed[0] == end_token else "in the chat template"
        yield finding("token-without-row", f"{message}: {needed[0]!r} is {role}, and has no row")
    elif without_row != [special_token(trained.side_files, "pad_token")]:  # the output pads with another token
        yield finding("unusable-tokens", f"{message}: the rest cannot be used")


def _chat_templates(files: SideFiles) -> str:
    """Return the text of all chat templates, to search."""
    contents = [content_of(files, name) for name in files if TEMPLATE.fullmatch(name)]
    return b"".join(contents).decode(errors="replace") or str(side_object(files, SETTINGS).get("chat_template"))


def rows_without_tokens(trained: Sequence[AdapterFiles | Base], base: Base, config: Config) -> Iterator[Finding]:
    """Name new rows for which no tokenizer was saved. They may be mere padding, or the new tokens may be lost."""
    before = text_settings(base.config).get("vocab_size")
    after = text_settings(config).get("vocab_size")
    if not before or not after or after <= before:
        return
    if any(has_vocabulary(stage.side_files) for stage in trained):
        return
    if has_vocabulary(base.side_files) and (tokenizer_size(base.side_files) or 0) <= before:
        yield finding(
            "rows-without-tokens",
            f"{trained[-1].label} has {counted(after - before, 'embedding row')} more than the base, but no "
            "tokenizer, so the output has no tokens for them",
        )


def lost_tokens(adapters: Sequence[AdapterFiles]) -> Iterator[Finding]:
    """Name an earlier stage's tokens that have other ids in the last tokenizer, which is the output's."""
    holders = [files for files in adapters if TOKENIZER in files.side_files]
    for files in holders[:-1]:
        last = holders[-1]
        unlike = added_tokens(files.side_files).items() - added_tokens(last.side_files).items()
        if not unlike:
            continue
        # A token may have been made special in one run, and be a plain one with the same id in the other.
        ids = vocabulary(last.side_files)
        lost = [(index, token) for index, token in unlike if ids.get(token) != index]
        if lost:
            index, token = min(lost)
            yield finding(
                "token-ids-differ",
                f"{files.label} was trained with {token!r} as token {index}, which it is not in the "
                f"output's tokenizer, that of {last.label}",
            )


def blended_tokenizers(first: SideFiles, second: SideFiles) -> Iterator[Finding]:
    """Compare the tokenizers of two models that are blended. The output has the first one's."""
    of_first = {index: token for token, index in vocabulary(first).items()}
    of_second = {index: token for token, index in vocabulary(second).items()}
    differing = [index for index in of_first.keys() & of_second.keys() if of_first[index] != of_second[index]]
    extra = of_second.keys() - of_first.keys()
    if differing:
        index = min(differing)
        yield finding(
            "token-ids-differ",
            f"the tokenizers disagree on {counted(len(differing), 'id')}, so rows of different tokens are blended: "
            f"{index} is {of_first[index]!r} in A and {of_second[index]!r} in B. The output has A's tokenizer",
        )
    elif of_first and extra:
        lacking = f"{counted(len(extra), 'token')} of B's, from {of_second[min(extra)]!r}"
        yield finding("blend-extras", f"A's tokenizer is kept, and lacks {lacking}")
