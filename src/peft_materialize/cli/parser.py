"""The parser. argparse, because a cache hit has 0.3 s for everything and importing typer takes a third of that."""

import argparse
import re
from collections.abc import Collection
from typing import Any, NoReturn

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.options.declaration import Option, declared, flag_of, parse_options
from peft_materialize.common.options.parsers import OneOf, Several, parse_switch
from peft_materialize.common.version import __version__

Options = dict[str, Any]


class CommandParser(argparse.ArgumentParser):
    """Values stay text, for the parsers that recipes and the API share. A flag that was not given is absent."""

    def __init__(self, prog: str, description: str) -> None:
        super().__init__(
            prog,
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,  # an abbreviation in a script would break when a flag is added
        )
        self.options: dict[str, Option] = {}
        self.takes_command = False  # the user's own, after --
        self.intermixed = False  # flags may stand between its arguments
        self.add_argument("--json", action="store_true", help="print one JSON object")
        self.add_argument(
            "--quiet", "-q", action="store_true", help="no progress or summary; warnings and errors remain"
        )
        self.add_argument("--version", action="version", version=f"materialize {__version__}")

    def error(self, message: str) -> NoReturn:
        """Raise our own error, where argparse would print the usage and exit."""
        raise MaterializeError(message, f"see {self.prog} --help")

    def add_options(self, group: type, *only: str, without: Collection[str] = ()) -> None:
        """Add a flag for each option of a group, or for those named."""
        title = re.sub("(?<=.)([A-Z])", r" \1", group.__name__).lower()
        section = self if only else self.add_argument_group(title)
        for name, option in declared(group).items():
            if option.help and name in (only or [name]) and name not in without:
                self.options[name] = option
                aliases = ["--base-model"] if name == "base" else []
                section.add_argument(flag_of(name), *aliases, help=option.help, **_settings(option))

    def add_recipe(self) -> None:
        """Add `--config`."""
        self.add_argument(
            "--config", metavar="FILE", help="a YAML recipe with any of these flags; the command line wins"
        )

    def parse(self, words: list[str]) -> Options:
        """Return the flags that were given, and for a command that takes one, the words after `--`."""
        command = {}
        if self.takes_command:
            cut = words.index("--") if "--" in words else len(words)
            command = {"command": words[cut + 1 :]}
            words = words[:cut]
        spelled: list[str] = []
        for word in words:
            if spelled[-1:] == ["--vllm-args"]:
                spelled[-1] += f"={word}"  # another program's flags, which are left as they are
            elif re.fullmatch(r"--[\w-]+", "".join(spelled[-1:])) and re.match(r"-[\d.]", word):
                spelled[-1] += f"={word}"  # argparse takes -1e-3 for a flag
            elif word.startswith("--"):
                flag, equals, value = word.partition("=")
                spelled.append(flag.replace("_", "-") + equals + value)
            else:
                spelled.append(word)
        if self.intermixed:
            return vars(self.parse_intermixed_args(spelled)) | command
        return vars(self.parse_args(spelled)) | command


def _settings(option: Option) -> dict[str, Any]:
    """Return argparse's keywords for an option."""
    if option.parse is parse_switch:
        return {"action": "store_true"}
    metavar = "|".join(option.parse.choices) if isinstance(option.parse, OneOf) else option.metavar
    action = "append" if isinstance(option.parse, Several) else "store"
    settings = {"action": action, "metavar": metavar}
    if option.bare:
        settings |= {"nargs": "?", "const": option.bare}
    return settings


def take(group: type, options: Options) -> dict[str, Any]:
    """Remove a group's own options from `options`, and parse them."""
    known = declared(group)
    return parse_options(known, {name: options.pop(name) for name in known if name in options})
