"""The commands that merge adapters: the main job, `run` and `sweep`."""

import sys
import time
from typing import Any

from ..api import carry_out
from ..cache.entries import remove_entry
from ..errors import MaterializeError
from ..execute import Result, materialized, open_merge
from ..options.recipe import make_recipe, parse_count, parse_number, parse_path, parse_switch
from ..report.words import summary
from ..units import format_size, parse_duration
from .flags import SWEEP_OPTIONS
from .terminal import Terminal, columns

Options = dict[str, Any]


def _as_json(result: Result) -> dict[str, Any]:
    data = {"path": result.path and str(result.path), "cached": result.cached, "base": result.base}
    optional = {"url": result.url, "plan": result.plan}
    return data | {"adapters": result.adapters, "manifest": result.manifest} | {k: v for k, v in optional.items() if v}


def merge(options: Options, terminal: Terminal) -> int:
    began = time.monotonic()
    result = carry_out(make_recipe(options), terminal)
    text = result.url or str(result.path)
    if plan := result.plan:
        rows = [
            [name, one["dtype"], one["shape"], "merge" if one["merged"] else "copy"]
            for name, one in plan["tensors"].items()
        ]
        files = [[name, format_size(size)] for name, size in plan["shards"].items()]
        text = "\n\n".join([columns(rows), columns(files + [[name, ""] for name in plan["side_files"]])])
    terminal.result(text, _as_json(result), summary(result, time.monotonic() - began))
    return 0


def _refuse_destination(options: Options, command: str) -> None:
    if found := [name for name in ("output", "push_to") if options.get(name)]:
        raise MaterializeError(f"{command} merges into the cache, and the recipe sets {found[0]}", "remove that line")


def run(options: Options, terminal: Terminal) -> int:
    from ..evaluate.command import check_command
    from ..evaluate.run import run_command

    began = time.monotonic()
    command, remove = options.pop("command"), parse_switch(options.pop("rm", False), "--rm")
    check_command(command)
    _refuse_destination(options, "run")
    if options.get("dry_run"):
        raise MaterializeError("run has no dry run, and the recipe sets dry-run", "remove that line")
    with materialized(open_merge(make_recipe(options), terminal)) as result:
        terminal.close_bar()
        terminal.on_note(summary(result, time.monotonic() - began))
        code = run_command(command, str(result.path), sys.stderr if terminal.as_json else None)
    removed = remove and code == 0 and remove_entry(result.manifest["key"])
    if remove and code == 0 and not removed:
        terminal.on_note(f"{result.path} stays, as another process is using it")
    terminal.result(None, _as_json(result) | {"exit_code": code, "removed": removed})
    return code


def sweep(options: Options, terminal: Terminal) -> int:
    from ..evaluate.checkpoints import Selection, parse_steps
    from ..evaluate.records import read_records, table
    from ..evaluate.sweep import Sweep, plan_sweep, run_sweep

    own = {name: options.pop(name) for name in SWEEP_OPTIONS if name in options}
    if absent := [name for name in ("checkpoints", "results") if name not in own]:
        raise MaterializeError(f"sweep needs --{absent[0]}", "see materialize sweep --help")
    if "adapter" in options or own.get("executor", "local") not in ("local", "ray"):
        raise MaterializeError("a sweep's recipe takes no adapter, and its executor is local or ray", "correct it")
    _refuse_destination(options, "sweep")

    def given(name: str, parse: Any, default: Any = None) -> Any:
        return parse(own[name], "--" + name.replace("_", "-")) if name in own else default

    steps = own.get("steps", "")
    command = tuple(options.pop("command"))
    plan = Sweep(
        make_recipe(options | {"adapter": "each checkpoint"}),
        given("checkpoints", parse_path),
        given("results", parse_path),
        command,
        Selection(
            parse_steps(",".join(map(str, steps)) if isinstance(steps, list) else str(steps)),
            given("every", parse_count, 1),
            given("last", parse_count),
        ),
        given("include_base", parse_switch, False),
        given("watch", parse_switch, False),
        given("idle_timeout", parse_duration),
        given("jobs", parse_count),
        own.get("executor", "local"),
        own.get("ray_address"),
        given("num_gpus", lambda value, flag: parse_number(value, flag, 0)),
    )
    if plan.recipe.dry_run:
        chosen = [str(one.path) for one in plan_sweep(plan, terminal)]
        terminal.result("\n".join(chosen), {"checkpoints": chosen})
        return 0

    def show(text: str | None) -> None:
        if (records := read_records(plan.results)) or text:
            terminal.result(columns(table(records)), {"results": str(plan.results), "checkpoints": records}, text)

    try:
        outcomes = run_sweep(plan, terminal)
    except KeyboardInterrupt:
        show(None)
        raise
    failed = [record["name"] for record in outcomes if record["status"] not in ("ok", "skipped")]
    show(
        f"{len(failed)} of {len(outcomes)} failed: {', '.join(failed)}" if failed else f"results are in {plan.results}"
    )
    return 1 if failed else 0
