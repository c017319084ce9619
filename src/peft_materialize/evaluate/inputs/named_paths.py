"""The words of a command, the values of a YAML file and the texts of a script that may name a local file or folder."""

# Any word may be tried as a path. os.path answers no for one that is too long, where Path raises.
# ruff: noqa: PTH110, PTH111, PTH118, PTH120, PTH207

import ast
import glob
import itertools
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress

import yaml

from peft_materialize.evaluate.harnesses.command_lines import without_subcommands

_REDIRECTION = re.compile(r"""(?<![-=<])>+\s*("[^"]*"|'[^']*'|\S+)""")
_GLOB = re.compile(r"[\w./ -]*[\w/]\*[\w.*/-]*|\*[\w-]*\.\w+")
_WORD = re.compile(r"""[^\s=,;|&<>()\[\]"'@]+""")
_FOLDER_KEY = re.compile("path|dir|data|include")
_OUTPUT_KEY = re.compile("output|cache|log")
_FILE_NAME = re.compile(r"[^\n\0]{1,500}\.\w{1,8}")
_LONGEST_PATH = 1024


def _expanded(text: str) -> str | None:
    """Return the text with `~` and variables filled in. None if it cannot name one path, as with a placeholder."""
    text = os.path.expanduser(os.path.expandvars(text))
    if not text.strip() or len(text) >= _LONGEST_PATH or re.search(r"[\0\n{}$]", text):
        return None
    return os.path.normpath(text)


def matches_of(name: str, directory: str) -> list[str]:
    """Return the paths that a name stands for if it is a glob, and otherwise none."""
    return sorted(glob.glob(name, root_dir=directory, recursive=True)) if _GLOB.fullmatch(name) else []


def _module_paths(module: str) -> list[str]:
    path = module.replace(".", "/")
    return [f"{path}.py", path]


def _texts_in(word: str, may_be_prose: bool) -> list[str]:
    """Return the word, and what follows `=`, stands between commas or precedes Inspect's `@task` in it."""
    texts = [word, word.partition("=")[2], *re.split("[=,]", word), *re.findall('"([^"]*)"', word)]
    if may_be_prose and " " in word:  # such as a system prompt
        return texts
    for chunk in re.split(r"""[\s=,;|&<>()\[\]"']+""", word):
        texts.append(chunk)
        if not re.search("://|[{$]", chunk):
            texts += re.split("[@:]", chunk)
    return texts


def _texts_in_script(script: str) -> list[str]:
    """What the script redirects its output to is no input."""
    script = without_subcommands(_REDIRECTION.sub(" ", script))
    texts = _texts_in(script, may_be_prose=False)
    with suppress(ValueError):  # a quote is not closed
        for word in shlex.split(script):
            texts += _texts_in(word, may_be_prose=False)
    for module in re.findall(r"\s-m\s+([\w.]+)", script):
        texts += _module_paths(module)
    return texts


def texts_in_command(command: Sequence[str]) -> list[str]:
    """Return each part of the command's arguments that might be a path, as it is written."""
    texts = []
    for previous, word in itertools.pairwise(command):
        if without_subcommands(f"{previous} {word}") != f"{previous} {word}" and " " not in word + previous:
            continue  # the `eval` of `inspect eval`
        if previous == "-m":
            texts += _module_paths(word)
        if re.fullmatch(r"-\w*c", previous):
            texts += _texts_in_script(word)
        else:
            texts += _texts_in(word, may_be_prose=True)
    return list(dict.fromkeys(texts))


def in_command(command: Sequence[str]) -> list[str]:
    """Return the paths and globs that the command's arguments may name. They need not exist."""
    names = (_expanded(text) for text in texts_in_command(command))
    return list(dict.fromkeys(name for name in names if name))


def with_real_paths(command: Sequence[str], directory: str) -> tuple[str, ...]:
    """Return the command with each path that exists as its real path, so that `tasks` equals `./tasks/`."""

    def real(text: str) -> str:
        name = None if "$" in text else _expanded(text)
        if name and os.path.exists(os.path.join(directory, name)):
            return os.path.realpath(os.path.join(directory, name))
        return text

    def respelled(word: str) -> str:
        flag, equals, value = word.partition("=")
        if real(word) != word:
            return real(word)
        if " " in value and real(value) != value:
            return flag + equals + real(value)
        return _WORD.sub(lambda match: real(match[0]), word)

    # A virtual environment's Python is a link to the system's, and yet another program.
    program = [os.path.join(directory, os.path.normpath(word)) if "/" in word else word for word in command[:1]]
    return (*program, *map(respelled, command[1:]))


def _values(node: yaml.Node, key: str, seen: set[int]) -> Iterator[str]:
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
        yield node.value.rpartition(".")[0].replace(".", "/") + ".py"
    elif re.search("[./]", node.value) or _FOLDER_KEY.search(key):  # `split: test` does not name the folder test/
        yield node.value


def in_yaml(document: yaml.Node) -> list[str]:
    """Return the values that may be paths, as they are written."""
    return list(dict.fromkeys(value for value in _values(document, "", set()) if len(value) < _LONGEST_PATH))


def in_python(source: bytes) -> list[str]:
    """Return the texts of a script that look like a file's name, and the files of the modules that it imports."""
    texts = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and _FILE_NAME.fullmatch(node.value):
            texts.append(node.value)
        elif isinstance(node, ast.Import):
            texts += [_module_paths(alias.name)[0] for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            texts.append(_module_paths(node.module)[0])
    return list(dict.fromkeys(texts))


def beside_or_here(text: str, file: str) -> list[str]:
    """Return what a text in a file may name: a path relative to that file, or to the command's folder."""
    if not text.strip(". /"):  # a stop sequence, and no folder
        return []
    names = _expanded(os.path.join(os.path.dirname(file), text)), _expanded(text)
    return list(dict.fromkeys(name for name in names if name))
