"""Filling placeholders into a script for `sh -c`, so that a path with a space or a quote stays one word."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from peft_materialize.common.errors import MaterializeError

PLACEHOLDER = re.compile(r"\{(model|name|results|url|tokenizer|items)\}")
_SHELLS = ("sh", "bash", "zsh", "dash", "ksh", "ash")
_OPTIONS_WITH_VALUE = re.compile(r"[-+]\w*[oO]\w*|--rcfile|--init-file")
_TOKEN = re.compile(rf"{PLACEHOLDER.pattern}|\$\(|<<<|<<|\\[^{{]|.", re.DOTALL)
# After these words, another shell splits the text again, and the quotes that protected a path here are gone.
_READS_AGAIN = re.compile(
    rf"(?:^|[\s;&|(/])(?:(?:{'|'.join(_SHELLS)})\s[^;&|\n]*?(?<!\S)-\w*c\w*\s|(?:eval|ssh|trap)\s|--wrap[=\s])"
)
_SUBCOMMAND_EVAL = re.compile(r"(?<=\w)[ \t]+eval(?=\s)")
_SHELL_KEYWORD = re.compile(r"\b(then|do|else)$")


def script_places(command: Sequence[str]) -> list[int]:
    """Return the places of the arguments that a shell reads as its script, also after `env`, `srun` and the like."""
    places = []
    for start, word in enumerate(command):
        if PurePath(word).name not in _SHELLS:
            continue
        place, reads_script = start + 1, False
        while place < len(command) and command[place].startswith(("-", "+")):
            reads_script |= bool(re.fullmatch(r"-\w*c\w*", command[place]))
            place += 2 if _OPTIONS_WITH_VALUE.fullmatch(command[place]) else 1
        if reads_script and place < len(command):
            places.append(place)
    return places


def _is_read_again(statement: str) -> bool:
    """Whether the text so far passes its next word to another shell. The `eval` of `inspect eval` does not."""
    words = _SUBCOMMAND_EVAL.sub(
        lambda match: match[0] if _SHELL_KEYWORD.search(statement[: match.start()]) else "", statement
    )
    return bool(_READS_AGAIN.search(words))


def _refusal(name: str, value: str, where: str) -> MaterializeError:
    return MaterializeError(
        f"{{{name}}} is {value!r}, which cannot be kept as one word {where}",
        f'write "$MATERIALIZE_{name.upper()}" there, or use a path with no space, quote or other special character',
    )


def _escaped(value: str, quote: str) -> str:
    """Return the value as it must be written after this opening quote."""
    if quote == "'":
        return value.replace("'", "'\\''")
    if quote == '"':
        return re.sub(r'([$`"\\])', r"\\\1", value)
    return shlex.quote(value)


def fill_script(script: str, values: Mapping[str, str]) -> str:
    """Fill in each placeholder, with the escapes that its place needs. A value that needs none goes in as it is."""
    filled: list[str] = []
    contexts = [""]  # the open quotes and brackets, with the innermost last
    statement = ""  # the text since the last operator
    has_document = is_in_document = False
    for match in _TOKEN.finditer(script):
        token, name, context = match[0], match[1], contexts[-1]
        if name in values and shlex.quote(values[name]) != values[name]:
            value = values[name]
            # In a nested script or a here-document, only quotes that the user has put around it are known to hold.
            around = script[match.start() - 1 : match.start()] + script[match.end() : match.end() + 1]
            is_plain = not re.search(r"""['"$`\\\n]""", value)
            if is_in_document or "`" in contexts:
                if not (is_plain and (around[:1] in ("'", '"') or context == '"')):
                    raise _refusal(name, value, "in a here-document or between backquotes")
                token = value
            elif _is_read_again(statement):
                is_quoted_twice = context in ("'", '"') and around[:1] in ("'", '"') and around[:1] != context
                if not (is_plain and (is_quoted_twice or statement.endswith('\\"'))):
                    raise _refusal(name, value, "in a script that a second shell reads")
                token = value
            else:
                token = _escaped(value, context)
        elif name in values:
            token = values[name]
        elif context == "#":
            if token == "\n":
                contexts.pop()
        elif context == "'":
            if token.endswith("'"):  # a backslash escapes nothing here
                contexts.pop()
        elif (token in ('"', "`") and token == context) or (token == ")" and context == "("):
            contexts.pop()
        elif token in ("$(", "`") or (context != '"' and token in ("'", '"', "(")):
            contexts.append(token[-1])
        elif context != '"' and token == "#" and not statement[-1:].strip():
            contexts.append("#")
        elif context != '"' and token == "<<":
            has_document = True
        is_in_document |= has_document and token == "\n"
        is_operator = token in (";", "&", "|", "\n") and contexts[-1] not in ("'", '"')
        statement = "" if is_operator else statement + token
        filled.append(token)
    return "".join(filled)
