"""Reading --config FILE.yaml."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.text import read_bytes
from peft_materialize.common.options.declaration import Option, option_name, parse_options
from peft_materialize.common.options.parsers import parse_path

_NOTHING = ("", "~", "null", "Null", "NULL")
_SWITCHES = {"true": True, "yes": True, "false": False, "no": False}


def _plain(node: yaml.Node, path: Path, depth: int = 0) -> Any:
    """Return a node as dicts, lists and text.

    Scalars stay text for each option's own parser, since YAML reads the folder 2026-01-31 as a date, and 010 as 8.
    """
    if depth > 3:
        raise MaterializeError(
            f"{path}, line {node.start_mark.line + 1}: nested too deep", "give plain values or lists"
        )
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, path, depth + 1) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        values: dict[str, Any] = {}
        for key, item in node.value:
            name = str(key.value).strip()
            if not depth:  # a deeper name is the user's own, such as an evaluation's
                name = option_name(name)
            if name in values:
                raise MaterializeError(f"{path}, line {key.start_mark.line + 1}: {name} is given twice", "keep one")
            values[name] = _plain(item, path, depth + 1)
        return values
    if getattr(node, "style", None):  # quoted
        return node.value
    return None if node.value in _NOTHING else _SWITCHES.get(node.value.lower(), node.value)


def read_recipe(path: Path) -> dict[str, Any]:
    """Return a recipe's options, without those that it leaves empty."""
    try:
        document = yaml.compose(read_bytes(path), yaml.SafeLoader)
    except RecursionError:
        raise MaterializeError(f"{path} is nested too deep", "give plain values or lists") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise MaterializeError(f"{path}{where}: not valid YAML: {problem}", "write one `flag: value` a line") from error
    if not isinstance(document, yaml.MappingNode):
        raise MaterializeError(f"{path} is not a recipe: it holds no options", "write one `flag: value` a line")
    return {name: value for name, value in _plain(document, path).items() if value is not None}


def with_recipe(flags: dict[str, Any], known: Mapping[str, Option]) -> dict[str, Any]:
    """Return the options of the file that --config names, under those of the command line."""
    path = parse_path(flags.pop("config"), "--config")
    replaced = {*flags, *(("output", "push_to") if flags.keys() & {"output", "push_to"} else ())}
    recipe = {name: value for name, value in read_recipe(path).items() if name not in replaced}
    try:
        parse_options(known, {name: value for name, value in recipe.items() if name not in ("json", "quiet")})
    except MaterializeError as error:
        raise MaterializeError(f"{path}: {error.message}", error.hint) from error
    return recipe | flags
