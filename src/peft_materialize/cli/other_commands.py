"""The commands that work on finished models, and on the cache."""

import dataclasses
from datetime import datetime
from typing import Any

from ..cache.entries import Entry, budget, find_entry, list_entries, prune, remove_entry
from ..checks.findings import describe_logits
from ..checks.verify import verify_folder
from ..errors import MaterializeError, require
from ..options.recipe import parse_count, parse_number, parse_options, parse_path
from ..storage.files import cache_root
from ..units import counted, format_size, parse_duration, parse_size
from .terminal import Terminal, columns

Options = dict[str, Any]


def verify(options: Options, terminal: Terminal) -> int:
    folder, logits = parse_path(options.pop("folder"), "DIR"), options.pop("logits", False)
    found = verify_folder(folder, logits, options, terminal)
    files = len(found.manifest["files"])
    text = f"ok: {counted(files, 'file')} match the manifest"
    if found.logits:
        text += f"\n{'ok' if found.logits['conclusive'] else 'inconclusive'}: {describe_logits(found.logits)}"
    terminal.result(text, {"ok": True, "path": str(folder), "files": files, "logits": found.logits})
    return 0


def _as_json(entries: list[Entry]) -> list[dict[str, Any]]:
    return [dataclasses.asdict(entry) | {"path": str(entry.path)} for entry in entries]


def _total(entries: list[Entry]) -> str:
    return f"{counted(len(entries), 'merge')}, {format_size(sum(entry.size for entry in entries))}"


def cache(options: Options, terminal: Terminal) -> int:
    action, keys = options["action"], options["keys"]
    if bool(keys) != (action == "remove") or (action != "prune" and options.keys() & {"max_size", "older_than"}):
        raise MaterializeError(f"wrong arguments for cache {action}", "remove takes keys, and only prune takes limits")
    if action == "dir":
        terminal.result(str(cache_root()), {"path": str(cache_root())})
    elif action == "list":
        entries = list_entries()[::-1]
        rows = [
            [
                e.key[:16],
                format_size(e.size),
                f"{datetime.fromtimestamp(e.last_use):%Y-%m-%d %H:%M}",
                "in use" if e.in_use else None,
                e.base,
                e.adapter,
            ]
            for e in entries
        ]
        text = columns([["key", "size", "last use", "state", "base", "adapter"], *rows]) if rows else None
        terminal.result(text, {"path": str(cache_root()), "entries": _as_json(entries)}, _total(entries))
    elif action == "remove":
        entries = list({entry.key: entry for entry in map(find_entry, keys)}.values())
        if busy := [entry for entry in entries if not remove_entry(entry.key)]:
            raise MaterializeError(
                f"{busy[0].key[:16]} is in use, and was not removed", "wait for the command using it"
            )
        terminal.result("\n".join(e.key for e in entries), {"removed": _as_json(entries)}, f"removed {_total(entries)}")
    else:
        age = parse_duration(options["older_than"], "--older-than") if "older_than" in options else None
        size = parse_size(options["max_size"], "--max-size") if "max_size" in options else budget()
        removed, spared = prune(size, age)
        lines = [f"removed {e.key}" for e in removed] + [f"spared {e.key} (in use)" for e in spared]
        note = f"removed {_total(removed)}" + ("; give --max-size or --older-than" if size is age is None else "")
        terminal.result("\n".join(lines), {"removed": _as_json(removed), "spared": _as_json(spared)}, note)
    return 0


def report(options: Options, terminal: Terminal) -> int:
    from ..report.pages import write_report

    target = parse_path(options["output"], "--output")
    write_report(parse_path(options["folder"], "DIR"), target)
    terminal.result(str(target), {"path": str(target)})
    return 0


def blend(options: Options, terminal: Terminal) -> int:
    from ..operations.blend import blend

    a, b, out = (parse_path(options.pop(name), name.upper()) for name in ("a", "b", "out"))
    alpha, method = parse_number(options.pop("alpha"), "--alpha"), options.pop("method")
    result = blend(a, b, out, alpha, method, parse_options(options), terminal)
    terminal.result(
        str(out), result, "already blended" if result["cached"] else f"blended by {method} at alpha {alpha:g}"
    )
    return 0


def gguf(options: Options, terminal: Terminal) -> int:
    require("gguf", "gguf")
    from ..targets.gguf.export import export_gguf

    folder, target = parse_path(options["folder"], "DIR"), parse_path(options["output"], "--output")
    outtype = export_gguf(folder, target, options.get("outtype"), options.get("overwrite", False), terminal)
    size = target.stat().st_size
    terminal.result(
        str(target), {"path": str(target), "outtype": outtype, "size": size}, f"wrote {format_size(size)} of {outtype}"
    )
    return 0


def ui(options: Options, terminal: Terminal) -> int:
    from ..web.server import serve

    port = parse_count(options["port"], "--port")
    serve(
        options["host"],
        port,
        options.get("hub_only", False),
        lambda url, note: terminal.result(url, {"url": url}, note),
    )
    return 0
