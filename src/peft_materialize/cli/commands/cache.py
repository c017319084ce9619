"""`cache`: listing, removing and pruning merges."""

from collections import Counter
from datetime import datetime
from typing import Any

from peft_materialize.cli.parser import CommandParser, Options
from peft_materialize.cli.terminal import Terminal, columns
from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.cache_folder import cache_root
from peft_materialize.common.units import counted, format_size, parse_duration, parse_size
from peft_materialize.merge.cache.entries import Entry, budget, disk_usage, find_entries, list_entries, remove_entries
from peft_materialize.merge.cache.pruning import prune, remove_leftovers


def declare(parser: CommandParser) -> None:
    parser.intermixed = True
    parser.add_argument("action", choices=("list", "dir", "remove", "prune"))
    parser.add_argument("keys", metavar="KEY", nargs="*", default=[], help="for remove: a key, or its start")
    parser.add_argument("--max-size", metavar="SIZE", help="for prune, such as 200GB")
    parser.add_argument("--older-than", metavar="TIME", help="for prune: since the last use, such as 7d")


def _as_json(entries: list[Entry]) -> list[dict[str, Any]]:
    shown = ("key", "size", "last_use", "base", "adapter", "in_use")
    return [{"path": str(entry.path)} | {name: getattr(entry, name) for name in shown} for entry in entries]


def _total(entries: list[Entry]) -> str:
    return f"{counted(len(entries), 'merge')}, {format_size(disk_usage(entries))}"


def run(options: Options, terminal: Terminal) -> int:
    action = options["action"]
    keys = options["keys"]
    has_limits = "max_size" in options or "older_than" in options
    if bool(keys) != (action == "remove") or (has_limits and action != "prune"):
        raise MaterializeError(f"wrong arguments for cache {action}", "remove takes keys, and only prune takes limits")
    if action == "dir":
        terminal.result(str(cache_root()), {"path": str(cache_root())})
    elif action == "list":
        _list(terminal)
    elif action == "remove":
        _remove(keys, terminal)
    else:
        _prune(options, terminal)
    return 0


def _list(terminal: Terminal) -> None:
    entries = list_entries()[::-1]
    users = Counter(file for entry in entries for file in entry.stored)  # merges share their unchanged shards
    rows: list[list[Any]] = [["key", "size", "not shared", "last use", "state", "base", "adapter"]]
    listed = []
    for entry, fields in zip(entries, _as_json(entries), strict=True):
        own_size = sum(size for file, size in entry.stored.items() if users[file] == 1)
        last_use = f"{datetime.fromtimestamp(entry.last_use):%Y-%m-%d %H:%M}"
        state = "in use" if entry.in_use else None
        sizes = [format_size(entry.size), format_size(own_size)]
        rows.append([entry.key[:16], *sizes, last_use, state, entry.base, entry.adapter])
        listed.append(fields | {"own_size": own_size})
    data = {"path": str(cache_root()), "size": disk_usage(entries), "entries": listed}
    terminal.result(columns(rows) if entries else None, data, _total(entries))


def _remove(keys: list[str], terminal: Terminal) -> None:
    entries = find_entries(keys)
    removed = remove_entries(entry.key for entry in entries)
    busy = [entry for entry in entries if entry.key not in removed]
    if busy:
        raise MaterializeError(f"{busy[0].key[:16]} is in use, and was not removed", "wait for the command using it")
    text = "\n".join(entry.key for entry in entries)
    terminal.result(text, {"removed": _as_json(entries)}, f"removed {_total(entries)}")


def _prune(options: Options, terminal: Terminal) -> None:
    age = parse_duration(options["older_than"], "--older-than") if "older_than" in options else None
    size = parse_size(options["max_size"], "--max-size") if "max_size" in options else budget()
    removed, spared = prune(size, age)
    remove_leftovers(age)
    lines = [f"removed {entry.key}" for entry in removed] + [f"spared {entry.key} (in use)" for entry in spared]
    note = f"removed {_total(removed)}"
    if size is None and age is None:
        note += "; give --max-size or --older-than"
    terminal.result("\n".join(lines), {"removed": _as_json(removed), "spared": _as_json(spared)}, note)
