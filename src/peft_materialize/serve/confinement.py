"""What a request to swap may ask for, and which files it may make the server read."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import INPUT_GUARD
from peft_materialize.common.files.text import read_object
from peft_materialize.common.options.declaration import option_name, parse_options
from peft_materialize.common.options.parsers import parse_switch
from peft_materialize.common.options.places import Place, Url, as_url, is_url
from peft_materialize.common.options.recipe import OPTIONS

from .merges import IN_SWEEP, OF_ONE_MERGE, Options, absolute, refuse_options_without_merge
from .refusals import Forbidden, RestartNeeded

IN_SWAP = {name: one for name, one in OPTIONS.items() if one.in_swap}
_MOST_ADAPTERS = 64
_NOT_INHERITED = (*OF_ONE_MERGE, "accept", IN_SWEEP)  # by a swap, from the options that the server started with
_FOR_ADAPTERS = ["engine", *(name for name, one in OPTIONS.items() if one.for_adapters)]


def read_request(body: dict[str, Any]) -> Options:
    """The options that the body sets. With neither an adapter nor a model among them, they mean the base."""
    given = {option_name(name): value for name, value in body.items() if value is not None}
    to_base = parse_switch(given.pop("to_base", False), "to_base")
    in_sweep = parse_switch(given.pop(IN_SWEEP, False), IN_SWEEP)
    if barred := sorted(given.keys() & OPTIONS.keys() - IN_SWAP.keys()):
        raise MaterializeError(f"a swap cannot set {barred[0]}", f"a swap takes only {', '.join(IN_SWAP)} and to_base")
    options = {name: value for name, value in parse_options(IN_SWAP, given).items() if value != ()}
    if to_base + ("adapter" in options) + ("model" in options) != 1:
        raise MaterializeError(
            "a swap needs exactly one of adapter, model and to_base", "pass --adapter, --model or --to-base"
        )
    if len(options.get("adapter", ())) > _MOST_ADAPTERS:
        raise MaterializeError(f"a swap takes at most {_MOST_ADAPTERS} adapters", "merge some of them beforehand")
    refuse_options_without_merge(options)
    # A switch that is off is left out, so a request cannot turn off a check that the server was started with.
    return {name: value for name, value in (options | {IN_SWEEP: in_sweep}).items() if value is not False}


def request_for(options: Options, named: Callable[[str], str] = absolute) -> dict[str, Any]:
    """The body that asks for these options. A path that exists here is sent whole, as the server runs elsewhere."""
    body = {name: value for name, value in options.items() if name in (*IN_SWAP, IN_SWEEP)}
    if "model" in body:
        return body | {"model": named(body["model"])}
    return body | ({"adapter": list(map(named, body["adapter"]))} if "adapter" in body else {"to_base": True})


class Confinement:
    """`roots` are the folders of --allow-adapters. `started` are the options that the server started with."""

    def __init__(self, roots: Sequence[Place], started: Options, open_to: str | None = None) -> None:
        """`open_to` is the server's address, if other machines can reach it without an API key."""
        self._roots = [root for root in roots if isinstance(root, Path)]
        self._buckets = [root for root in roots if isinstance(root, Url)]
        self._open_to = open_to
        self._lasting = {name: value for name, value in started.items() if name not in _NOT_INHERITED}
        self.base = Path(started["base"]) if "base" in started else None

    def refuse_if_off(self) -> None:
        if not self._roots and not self._buckets:
            raise Forbidden("swapping is off on this server", "start it with --allow-adapters DIR")
        if self._open_to is not None:
            raise swapping_needs_a_key(self._open_to)

    def options_for(self, asked: Options) -> Options:
        if self.base is None and "model" not in asked:  # the one that an adapter names could be anywhere
            raise RestartNeeded("this server was started without a base", "start it with --base too")
        named = {"adapter": [self._allowed(text) for text in asked["adapter"]]} if "adapter" in asked else {}
        model = {"model": self._allowed(asked["model"])} if "model" in asked else {}
        lasting = {name: value for name, value in self._lasting.items() if not (model and name in _FOR_ADAPTERS)}
        return lasting | asked | named | model

    def _allowed(self, text: str) -> str:
        """An absolute path is never taken for a Hub id. What lies outside gets one answer, whether or not it exists."""
        if is_url(text) and any(map(as_url(text).is_relative_to, self._buckets)):
            return text
        if is_url(text) or not self._roots:
            raise _outside(text)
        paths = [root / text for root in self._roots]
        path = next((path for path in paths if self._is_below(path) and os.path.lexists(path)), paths[0])
        if not self._is_below(path):
            raise _outside(text)
        if not os.path.exists(path):  # noqa: PTH110 (Path's raises on a name that is too long)
            raise MaterializeError(
                f"{path}: no such file or folder", "give a path on the server; a swap fetches nothing from the Hub"
            )
        return str(Path(os.path.realpath(path.parent), path.name) if path.is_file() else path.resolve())

    def _is_below(self, path: Path) -> bool:
        return any(Path(os.path.realpath(path)).is_relative_to(root) for root in self._roots)

    def _is_bases(self, path: Path) -> bool:
        """The operator chose the base, with all that it links to. A root may lie inside it, and is not covered."""
        if self.base is None:
            return False
        inner_roots = [root for root in self._roots if self.base in root.parents]
        return path.is_relative_to(self.base) and not any(map(path.is_relative_to, inner_roots))

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Every input that this thread opens is checked, with its links resolved."""

        def guard(path: Path) -> None:
            if self._is_bases(path):
                return
            if not self._is_below(path):
                raise _outside(path)
            if self._lasting.get("trust_remote_code"):
                self._refuse_new_code(path)

        token = INPUT_GUARD.set(guard)
        try:
            yield
        finally:
            INPUT_GUARD.reset(token)

    def _refuse_new_code(self, path: Path) -> None:
        """--trust-remote-code was given for the base's code, and a checkpoint may only repeat that."""
        originals = {file.name: file for file in self.base.iterdir()} if self.base else {}
        if path.suffix == ".py":
            is_new = path.name not in originals or originals[path.name].read_bytes() != path.read_bytes()
        else:
            known = (_classes(file) for name, file in originals.items() if name.endswith("config.json"))
            is_new = path.name.endswith("config.json") and bool(_classes(path).difference(*known))
        if is_new:
            raise Forbidden(f"{path} brings code that the base does not have", "start the server on that checkpoint")


def _classes(path: Path) -> set[str]:
    """The classes that a config's `auto_map` names. An entry can point into any repo of the Hub."""
    return set(_named_classes(read_object(path)))


def _named_classes(value: Any, inside: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _named_classes(item, inside or name == "auto_map")
    elif isinstance(value, list):
        for item in value:
            yield from _named_classes(item, inside)
    elif inside and value:
        yield str(value)


def swapping_needs_a_key(host: str) -> Forbidden:
    return Forbidden(
        f"swapping needs an API key, since anyone who reaches {host} could swap the model",
        "start the server with VLLM_API_KEY set, or with --host 127.0.0.1",
    )


def _outside(path: object) -> Forbidden:
    return Forbidden(
        f"{path} is outside the server's --allow-adapters folder, or links to something that is",
        "copy the checkpoint into that folder",
    )
