"""Makes sure that the served model stops at the end of its turn, and that it can pad a batch."""

import re

from peft_materialize.common.files.text import json_bytes
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.side_files import GENERATION_CONFIG, side_object
from peft_materialize.formats.architecture.configs import Config, text_settings
from peft_materialize.merge.inputs.overlay import Files, add_stop_token, stop_tokens
from peft_materialize.merge.inputs.tokenizer import SETTINGS, SideFiles, special_token, special_tokens, token_id

from .templates import END_OF_TEXT, main_template, render

_GENERATES = re.compile(r"CausalLM|ConditionalGeneration|LMHeadModel")
_ANSWER = "Good day."


def with_usable_special_tokens(files: Files, base: SideFiles, config: Config) -> tuple[Files, list[Finding]]:
    """Add the token that ends a turn to the stop tokens, and replace a pad token that has no embedding row.

    Return the side files, and a note for each change. `config` is the output's.
    """
    files = dict(files)
    rows = text_settings(config).get("vocab_size")
    if not isinstance(rows, int):
        return files, []
    notes = [_replace_pad_without_row(files, base, rows)]
    if _GENERATES.search(str(config.get("architectures"))):
        notes.append(_stop_at_end_of_turn(files, rows))
    return files, [note for note in notes if note]


def _stop_at_end_of_turn(files: Files, rows: int) -> Finding | None:
    """Make the template's end-of-turn token a stop token. A pretrained base, for one, does not stop at <|im_end|>."""
    chat = render(main_template(files), [("user", "Hello"), ("assistant", _ANSWER)])
    closing = (chat or "").rpartition(_ANSWER)[2].strip()
    if not closing or END_OF_TEXT in closing:
        return None
    in_closing = {token: index for token, index in special_tokens(files).items() if token in closing}
    stops = stop_tokens(files)
    end_token = special_token(files, "eos_token")
    if any(token == end_token or index in stops for token, index in in_closing.items()):
        return None
    token = max(filter(closing.startswith, in_closing), key=len, default=None)
    if token is None or in_closing[token] >= rows:
        return None
    add_stop_token(files, in_closing[token])
    return finding("stop-token-added", f"the chat template ends an answer in {token!r}, which is now a stop token too")


def _replace_pad_without_row(files: Files, base: SideFiles, rows: int) -> Finding | None:
    """Replace a pad token that has no embedding row, and would raise IndexError. Padding is masked, so any will do."""
    pad = special_token(files, "pad_token")
    pad_of_base = special_token(base, "pad_token")
    if pad is None or pad == pad_of_base or (token_id(files, pad) or 0) < rows:
        return None
    for token in (pad_of_base, special_token(files, "eos_token")):
        index = token_id(files, token)
        if index is not None and index < rows:
            _replace_setting(files, SETTINGS, "pad_token", token)
            _replace_setting(files, "special_tokens_map.json", "pad_token", token)
            _replace_setting(files, GENERATION_CONFIG, "pad_token_id", index)
            return finding(
                "pad-token-replaced", f"the pad token {pad!r} has no saved row, so the output pads with {token!r}"
            )
    return None


def _replace_setting(files: Files, name: str, key: str, value: object) -> None:
    settings = side_object(files, name)
    if settings.get(key) not in (None, value):
        files[name] = json_bytes(settings | {key: value})
