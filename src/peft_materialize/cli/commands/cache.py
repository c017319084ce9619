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
    action, keys = options["action"], options["keys"]
    if bool(keys) != (action == "remove") or (action != "prune" and options.keys() & {"max_size", "older_than"}):
        raise MaterializeError(f"wrong arguments for cache {action}", "remove takes keys, and only prune takes limits")
    if action == "dir":
        terminal.result(str(cache_root()), {"path": str(cache_root())})
    elif action == "list":
        entries = list_entries()[::-1]
        users = Counter(place for entry in entries for place in entry.stored)
        own = {e.key: sum(size for place, size in e.stored.items() if users[place] == 1) for e in entries}
        listed = [row | {"own_size": own[row["key"]]} for row in _as_json(entries)]
        rows = [
            [
                e.key[:16],
                format_size(e.size),
                format_size(own[e.key]),
                f"{datetime.fromtimestamp(e.last_use):%Y-%m-%d %H:%M}",
                "in use" if e.in_use else None,
                e.base,
                e.adapter,
            ]
            for e in entries
        ]
        text = columns([["key", "size", "not shared", "last use", "state", "base", "adapter"], *rows]) if rows else None
        terminal.result(
            text, {"path": str(cache_root()), "size": disk_usage(entries), "entries": listed}, _total(entries)
        )
    elif action == "remove":
        entries = find_entries(keys)
        gone = remove_entries(entry.key for entry in entries)
        if busy := [entry for entry in entries if entry.key not in gone]:
            raise MaterializeError(
                f"{busy[0].key[:16]} is in use, and was not removed", "wait for the command using it"
            )
        terminal.result("\n".join(e.key for e in entries), {"removed": _as_json(entries)}, f"removed {_total(entries)}")
    else:
        age = parse_duration(options["older_than"], "--older-than") if "older_than" in options else None
        size = parse_size(options["max_size"], "--max-size") if "max_size" in options else budget()
        removed, spared = prune(size, age)
        remove_leftovers(age)
        lines = [f"removed {e.key}" for e in removed] + [f"spared {e.key} (in use)" for e in spared]
        note = f"removed {_total(removed)}" + ("; give --max-size or --older-than" if size is age is None else "")
        terminal.result("\n".join(lines), {"removed": _as_json(removed), "spared": _as_json(spared)}, note)
    return 0
