"""What a request to swap may ask for, and which files it may make the server read."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import INPUT_GUARD
from peft_materialize.common.files.disk import is_plain_name
from peft_materialize.common.files.text import read_object
from peft_materialize.common.options.declaration import option_name, parse_options
from peft_materialize.common.options.parsers import parse_switch
from peft_materialize.common.options.places import Place, Url, as_url, is_url
from peft_materialize.common.options.recipe import OPTIONS

from .merges import IN_SWEEP, OF_ONE_MERGE, Options, absolute, refuse_options_without_merge
from .refusals import Forbidden, RestartNeeded

IN_SWAP = {name: option for name, option in OPTIONS.items() if option.in_swap}  # the options that a request may set
_MOST_ADAPTERS = 64
_NOT_INHERITED = (*OF_ONE_MERGE, "accept", IN_SWEEP)  # by a swap, from the options that the server started with
_FOR_ADAPTERS = ["engine", *(name for name, option in OPTIONS.items() if option.for_adapters)]


def read_request(body: dict[str, Any]) -> Options:
    """Return the options that a request's body sets. With neither an adapter nor a model, they mean the base."""
    given = {option_name(name): value for name, value in body.items() if value is not None}
    to_base = parse_switch(given.pop("to_base", False), "to_base")
    in_sweep = parse_switch(given.pop(IN_SWEEP, False), IN_SWEEP)
    for name in sorted(given):
        if name in OPTIONS and name not in IN_SWAP:
            raise MaterializeError(f"a swap cannot set {name}", f"a swap takes only {', '.join(IN_SWAP)} and to_base")
    options = {name: value for name, value in parse_options(IN_SWAP, given).items() if value != ()}
    if [to_base, "adapter" in options, "model" in options].count(True) != 1:
        raise MaterializeError(
            "a swap needs exactly one of adapter, model and to_base", "pass --adapter, --model or --to-base"
        )
    if len(options.get("adapter", ())) > _MOST_ADAPTERS:
        raise MaterializeError(f"a swap takes at most {_MOST_ADAPTERS} adapters", "merge some of them beforehand")
    refuse_options_without_merge(options)
    options[IN_SWEEP] = in_sweep
    # A switch that is off is left out, so a request cannot turn off a check that the server was started with.
    return {name: value for name, value in options.items() if value is not False}


def request_for(options: Options, named: Callable[[str], str] = absolute) -> dict[str, Any]:
    """Return the body that asks for these options. `named` gives the name under which the server finds a checkpoint."""
    body = {name: value for name, value in options.items() if name in IN_SWAP or name == IN_SWEEP}
    if "extra_weights" in body and not body.get(IN_SWEEP):  # in a sweep they are relative to each checkpoint
        body["extra_weights"] = list(map(absolute, body["extra_weights"]))
    if "model" in body:
        body["model"] = named(body["model"])
    elif "adapter" in body:
        body["adapter"] = list(map(named, body["adapter"]))
    else:
        body["to_base"] = True
    return body


class Confinement:
    """Turns a request into the options of a merge, and keeps that merge from reading what the request may not."""

    def __init__(self, roots: Sequence[Place], started: Options, open_to: str | None = None) -> None:
        """`roots` are the places of --allow-adapters, and `started` the options that the server started with.

        `open_to` is the server's address, if other machines can reach it without an API key.
        """
        self._folders = [root for root in roots if isinstance(root, Path)]
        self._buckets = [root for root in roots if isinstance(root, Url)]
        self._open_to = open_to
        self._inherited = {name: value for name, value in started.items() if name not in _NOT_INHERITED}
        self.base = Path(started["base"]) if "base" in started else None

    def refuse_if_off(self) -> None:
        """Raise unless this server may swap at all."""
        if not self._folders and not self._buckets:
            raise Forbidden("swapping is off on this server", "start it with --allow-adapters DIR")
        if self._open_to is not None:
            raise swapping_needs_a_key(self._open_to)

    def options_for(self, asked: Options) -> Options:
        """Return the server's own options with the request's on top, and each path resolved in the allowed folders."""
        if self.base is None and "model" not in asked:  # the base that an adapter names could be anywhere
            raise RestartNeeded("this server was started without a base", "start it with --base too")
        options = dict(self._inherited)
        if "model" in asked:
            options = {name: value for name, value in options.items() if name not in _FOR_ADAPTERS}
        options |= asked
        if "model" in asked:
            options["model"] = self._resolve(asked["model"])
        if "adapter" in asked:
            options["adapter"] = list(map(self._resolve, asked["adapter"]))
        if "extra_weights" in asked:
            options["extra_weights"] = list(map(self._resolve_extra_weights, asked["extra_weights"]))
        return options

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Check every input that this thread opens during the block, with its links resolved."""

        def guard(path: Path) -> None:
            if self._is_of_base(path) or self._is_of_servers_tokenizer(path):
                return
            if not self._is_allowed(path):
                raise _outside(path)
            if self._inherited.get("trust_remote_code"):
                self._refuse_new_code(path)

        token = INPUT_GUARD.set(guard)
        try:
            yield
        finally:
            INPUT_GUARD.reset(token)

    def _resolve(self, text: str) -> str:
        """Return an allowed URL, or an absolute path, which is never taken for a Hub id.

        A path outside the allowed folders gets the same answer whether or not it exists.
        """
        if is_url(text) and any(map(as_url(text).is_relative_to, self._buckets)):
            return text
        if is_url(text) or not self._folders:
            raise _outside(text)
        candidates = [folder / text for folder in self._folders]
        existing = [path for path in candidates if self._is_allowed(path) and os.path.lexists(path)]
        path = (existing or candidates)[0]
        if not self._is_allowed(path):
            raise _outside(text)
        if not os.path.exists(path):  # noqa: PTH110 (Path's raises on a name that is too long)
            raise MaterializeError(
                f"{path}: no such file or folder", "give a path on the server; a swap fetches nothing from the Hub"
            )
        if path.is_file():  # it keeps its name, as a link in the Hub's cache must
            return str(Path(os.path.realpath(path.parent), path.name))
        return str(path.resolve())

    def _resolve_extra_weights(self, text: str) -> str:
        """Leave a name inside the checkpoint as it is, and treat any other path as a checkpoint's."""
        name = text.removeprefix("./")
        if is_plain_name(name) and not name.startswith("~"):
            return name
        return self._resolve(text)

    def _is_allowed(self, path: Path) -> bool:
        real_path = Path(os.path.realpath(path))
        return any(real_path.is_relative_to(folder) for folder in self._folders)

    def _is_of_base(self, path: Path) -> bool:
        """Return whether a file is the base's, which the operator chose with all that it links to."""
        return self.base is not None and self._lies_in_operators_folder(path, self.base)

    def _is_of_servers_tokenizer(self, path: Path) -> bool:
        """Return whether a file is from the folder of the server's own --tokenizer."""
        folder = self._inherited.get("tokenizer")
        return folder is not None and self._lies_in_operators_folder(path, Path(folder))

    def _lies_in_operators_folder(self, path: Path, folder: Path) -> bool:
        """An allowed folder may lie inside the operator's. Others can write there, so it is not covered."""
        inside = [allowed for allowed in self._folders if folder in allowed.parents]
        return path.is_relative_to(folder) and not any(map(path.is_relative_to, inside))

    def _refuse_new_code(self, path: Path) -> None:
        """Raise if a file brings code. --trust-remote-code was given for the base's, which a checkpoint may repeat."""
        of_base = {file.name: file for file in self.base.iterdir()} if self.base else {}
        is_new = False
        if path.suffix == ".py":
            is_new = path.name not in of_base or of_base[path.name].read_bytes() != path.read_bytes()
        elif path.name.endswith("config.json"):
            known = [_remote_classes(file) for name, file in of_base.items() if name.endswith("config.json")]
            is_new = bool(_remote_classes(path).difference(*known))
        if is_new:
            raise Forbidden(f"{path} brings code that the base does not have", "start the server on that checkpoint")


def _remote_classes(config: Path) -> set[str]:
    """Return the classes that a config's `auto_map` names, at any depth. An entry can point into any Hub repo."""
    return set(_names_in_auto_maps(read_object(config), in_auto_map=False))


def _names_in_auto_maps(value: Any, in_auto_map: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _names_in_auto_maps(item, in_auto_map or name == "auto_map")
    elif isinstance(value, list):
        for item in value:
            yield from _names_in_auto_maps(item, in_auto_map)
    elif in_auto_map and value:
        yield str(value)


def swapping_needs_a_key(host: str) -> Forbidden:
    """Return the error for a server that would swap for anyone who reaches `host`."""
    return Forbidden(
        f"swapping needs an API key, since anyone who reaches {host} could swap the model",
        "start the server with VLLM_API_KEY set, or with --host 127.0.0.1",
    )


def _outside(path: object) -> Forbidden:
    return Forbidden(
        f"{path} is outside the server's --allow-adapters folder, or links to something that is",
        "copy the checkpoint into that folder",
    )
