"""Removing secrets from a command or a message before it goes into a page that may be passed on."""

import os
import re
import shlex
from collections.abc import Sequence

REMOVED = "***"
# `tokenizer`, `max_tokens` and `add_bos_token` are no secrets, and `--api-key-var` only names one.
_NAME = (
    r"(?<![\w.-])(?![\w.-]*(bos|eos|pad|unk|end|start|prefix|stop)[_-]token)(?P<name>[\w.-]*?"
    r"(key|token|secret|passw(or)?d|passphrase|pwd|credentials?|auth|authorization|cookie|signature|sig|headers?))"
)
_SECRET_NAME = re.compile(_NAME, re.IGNORECASE)
_VALUE = r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\{[^{}]*\}|(?:(?:Bearer|Basic|Token) +)?[^\s,;&"']+)"""
_PATTERNS = [
    # api_key=VALUE, "token": "VALUE" and Authorization: Bearer VALUE
    (re.compile(rf"""(?i){_NAME}(?P<between>\\?["']?\s*[=:]\s*){_VALUE}"""), rf"\g<name>\g<between>{REMOVED}"),
    (re.compile(rf"(?i)(?=--?\w){_NAME}(?P<between>\s+)(?!-){_VALUE}"), rf"\g<name>\g<between>{REMOVED}"),
    (re.compile(r"(?<=://)[^/\s@]+(?=@)"), REMOVED),  # a URL's user and password
    (re.compile(r"(?i)(?<=Bearer )[\w.~+/=-]+"), REMOVED),
    (re.compile(r"\b(hf_|sk-|gh[pousr]_|github_pat_|xox[abp]-|AIza|AKIA|eyJ)[\w.-]{12,}"), REMOVED),
]
_SHORTEST_SECRET = 8


def without_secrets(text: str) -> str:
    """Replace what is named as a secret, what looks like a well-known key, and this environment's own secrets."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and _SECRET_NAME.fullmatch(name) and not name.endswith("PWD"):
            text = text.replace(value, REMOVED)
    for pattern, replacement in _PATTERNS:
        text = pattern.sub(replacement, text)
    return text


def command_without_secrets(command: Sequence[str]) -> str:
    """Return the command as one line. The word after a flag such as `--api-key` goes whole, spaces and all."""
    words = []
    for before, word in zip(["", *command], command, strict=False):
        flag, equals, _ = word.partition("=")
        is_login = before == "-u" and ":" in word  # as in curl's -u NAME:PASSWORD
        if is_login or (_is_secret_flag(before) and not word.startswith("--")):
            words.append(REMOVED)
        elif equals and _is_secret_flag(flag):
            words.append(f"{flag}={REMOVED}")
        else:
            cleaned = without_secrets(word)
            words.append(shlex.quote(cleaned) if re.search(r"\s", cleaned) or not cleaned else cleaned)
    return " ".join(words)


def _is_secret_flag(word: str) -> bool:
    return word == "--user" or (word.startswith("-") and bool(_SECRET_NAME.fullmatch(word)))
