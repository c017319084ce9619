"""The words of a command, and the values of a YAML file, that may name a local file or folder."""

import glob
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import yaml

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.text import read_bytes

_REDIRECTION = re.compile(r"""(?<![-=<])>+\s*("[^"]*"|'[^']*'|\S+)""")
_GLOB = re.compile(r"[\w./ -]*[\w/]\*[\w.*/-]*|\*[\w-]*\.\w+")
_FOLDER_KEY, _OUTPUT_KEY = re.compile("path|dir|data|include"), re.compile("output|cache|log")


def _spellings(text: str) -> Iterator[str]:
    """A path with a placeholder or an unknown variable in it names no one file."""
    text = os.path.expanduser(os.path.expandvars(text))  # noqa: PTH111 (Path's raises on ~nobody)
    if text.strip() and len(text) < 1024 and not re.search(r"[\0\n{}$]", text):
        if _GLOB.fullmatch(text):
            yield from sorted(glob.glob(text, recursive=True))  # noqa: PTH207
        yield os.path.normpath(text)


def in_command(command: Sequence[str]) -> list[str]:
    """Also after `=`, in a list with commas, before Inspect's `@task`, and in a script for `sh -c`."""
    texts = []
    for before, word in zip(["", *command], command, strict=False):
        if before == "-m":
            texts += [f"{word.replace('.', '/')}.py", word.replace(".", "/")]
        pieces = [word]
        if re.fullmatch(r"-\w*c", before):
            pieces = [script := _REDIRECTION.sub(" ", word)]
            with suppress(ValueError):
                pieces += shlex.split(script)
            texts += [f"{name.replace('.', '/')}.py" for name in re.findall(r"\s-m\s+([\w.]+)", script)]
        for piece in pieces:
            texts += [piece, piece.partition("=")[2], *re.split("[=,]", piece), *re.findall('"([^"]*)"', piece)]
            is_prose = " " in piece and piece is word  # such as a system prompt
            for chunk in () if is_prose else re.split(r"""[\s=,;|&<>()\[\]"']+""", piece):
                texts += [chunk, *(re.split("[@:]", chunk) if not re.search("://|[{$]", chunk) else ())]
    return list(dict.fromkeys(path for text in texts for path in _spellings(text)))


def _values(node: yaml.Node, key: str, seen: set[int]) -> Iterator[tuple[str, str]]:
    if id(node) in seen or _OUTPUT_KEY.match(key):
        return
    seen.add(id(node))
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            yield from _values(value, str(name.value), seen)
    elif isinstance(node, yaml.SequenceNode):
        for value in node.value:
            yield from _values(value, key, seen)
    elif node.tag == "!function":  # lm-eval's `!function utils.process` lies in utils.py
        yield key, node.value.rpartition(".")[0].replace(".", "/") + ".py"
    elif re.search("[./]", node.value) or _FOLDER_KEY.search(key):  # `split: test` does not name the folder test/
        yield key, node.value


def in_yaml(path: Path) -> list[str]:
    """As it has them, so they may be relative to its own folder or to the current one."""
    with suppress(OSError, MaterializeError, yaml.YAMLError, RecursionError):  # the harness will say what is wrong
        if document := yaml.compose(read_bytes(path), getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            return list(dict.fromkeys(value for _, value in _values(document, "", set()) if len(value) < 1024))
    return []


def beside_or_here(text: str, file: str) -> list[str]:
    if not text.strip(". /"):  # a stop sequence, and no folder
        return []
    return list(dict.fromkeys([*_spellings(os.path.join(os.path.dirname(file), text)), *_spellings(text)]))  # noqa: PTH118, PTH120
