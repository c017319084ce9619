"""An option is a field of a dataclass, made by `option`. Flags, recipes, keywords and the form all read it there."""

import dataclasses
import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from peft_materialize.common.errors import MaterializeError

from .parsers import Parser, parse_switch

_ALIASES = {"base_model": "base", "adapters": "adapter"}


@dataclass(frozen=True)
class Option:
    """All that the command line, recipes, the Python API and the web form need to know of one option."""

    default: Any
    parse: Parser
    help: str | None  # None: it has no flag
    metavar: str | None = None
    bare: str | None = None  # what the flag means without a value
    recorded: bool = False  # the manifest notes it, though it is outside the key
    label: str | None = None  # puts it on the web form, which strangers may reach
    # Lets a request to the vLLM swap route set it. Never for one that runs code, writes, or takes a regex.
    in_swap: bool = False
    of_one_merge: bool = False  # it means nothing for the base alone, and a server's does not hold for its swaps
    for_adapters: bool = False  # it means nothing for a full model


def option(default: Any, parse: Parser, help: str | None, metavar: str | None = None, **more: Any) -> Any:
    """Declare a dataclass field that is an option. `more` sets the other fields of `Option`."""
    declaration = Option(default, parse, help, metavar, **more)
    return dataclasses.field(default=default, repr=help is not None, metadata={"option": declaration})


def switch(help: str, **more: Any) -> Any:
    """Declare an option that takes no value, and is off by default."""
    return option(False, parse_switch, help, **more)


def declared(group: type) -> dict[str, Option]:
    """Return the options of a dataclass, by keyword."""
    return {field.name: field.metadata["option"] for field in dataclasses.fields(group) if field.metadata}


def option_name(spelling: object) -> str:
    """Return the keyword for any accepted spelling of an option."""
    name = str(spelling).removeprefix("--").replace("-", "_")
    return _ALIASES.get(name, name)


def flag_of(name: str) -> str:
    """Return the flag for a keyword, such as `--lora-alpha` for `lora_alpha`."""
    return "--" + name.replace("_", "-")


def parse_options(known: Mapping[str, Option], options: Mapping[str, Any]) -> dict[str, Any]:
    """Validate each option on its own. None means left out."""
    parsed = {}
    for spelling, value in options.items():
        name = option_name(spelling)
        if name not in known:
            near = difflib.get_close_matches(name, known, 1)
            raise MaterializeError(
                f"unknown option {spelling!r}", f"use {near[0]}" if near else "see materialize --help"
            )
        if value is not None:
            parsed[name] = known[name].parse(value, flag_of(name))
    return parsed
