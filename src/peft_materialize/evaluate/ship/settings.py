"""The options of `ship`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.findings import Policy
from peft_materialize.common.options.declaration import declared, option, option_name, parse_options, switch
from peft_materialize.common.options.parsers import OneOf, Several, parse_path, parse_text
from peft_materialize.common.options.recipe import OPTIONS, Access, HowToRun, WhatToCheck, WhereToWrite
from peft_materialize.evaluate.decide.goals import WhatToPick
from peft_materialize.evaluate.results.directions import Directions
from peft_materialize.evaluate.settings import Sweep, WhatToSweep, make_sweep, parse_words

# The flags of a sweep that say how to run an evaluation. A sweep's recipe may hold the others, which then do nothing.
HOW_TO_EVALUATE = ("evaluation", "timeout", "redo", "keep_scores", "serve", "vllm_args", "num_gpus", "executor", "jobs")
# The options of a merge that cannot make it another model unseen. The rest are taken from the row's manifest.
_OF_MERGE = {"base", *declared(WhatToCheck), *declared(HowToRun), *declared(Access)}


@dataclass(frozen=True)
class WhatToShip:
    """The options that only `ship` has."""

    checkpoint: str | None = option(None, parse_text, "ship this row in place of the pick; the card says so", "NAME")
    quantize: str = option("none", OneOf(("none", "keep", "fp8")), "fp8 ships a smaller copy, once it is scored")
    convert: tuple[str, ...] = option(
        (), parse_words, "ship what this command makes of {model} in the folder {output}, once it is scored", '"..."'
    )
    with_report: bool = switch("add the HTML report, which quotes prompts and answers")


SHIP_OPTIONS = OPTIONS | {
    name: declaration
    for group in (WhatToSweep, WhatToPick, Directions, WhatToShip)
    for name, declaration in declared(group).items()
}


@dataclass(frozen=True, kw_only=True)
class Shipment(WhatToShip, WhatToPick):
    """Every option of one `ship`."""

    folders: tuple[Path, ...]  # of results
    directions: Directions
    policy: Policy
    destination: dict[str, Any]  # the merge's options that say where to write
    merge_options: dict[str, Any]
    sweep: Sweep  # its evaluations score a smaller model. It may have none


def make_shipment(results: Any, options: Mapping[str, Any], evaluate: Any) -> Shipment:
    """Parse flags, a recipe's lines or keywords. `evaluate` is as for a sweep."""
    folders = Several(parse_path)(results, "RESULTS")
    if not folders:
        raise MaterializeError("no results folder was given", "pass a sweep's results")
    parsed = parse_options(SHIP_OPTIONS, options)
    given = {option_name(name): value for name, value in options.items() if value is not None}

    def of_group(group: type) -> dict[str, Any]:
        return {name: parsed[name] for name in declared(group) if name in parsed}

    own = WhatToShip(**of_group(WhatToShip))
    _check_combinations(own, parsed)
    how_to_evaluate = {name: given[name] for name in (*HOW_TO_EVALUATE, "evaluations") if name in given}
    how_to_evaluate["serve"] = bool(parsed.get("serve") or parsed.get("url"))  # a running server holds another model
    return Shipment(
        **vars(own),
        **of_group(WhatToPick),
        folders=folders,
        directions=Directions(**of_group(Directions)),
        policy=WhatToCheck(**of_group(WhatToCheck)).policy,
        destination={name: given[name] for name in declared(WhereToWrite) if name in given},
        merge_options={name: value for name, value in given.items() if name in _OF_MERGE},
        sweep=make_sweep(how_to_evaluate | {"checkpoints": folders[0], "results": folders[0]}, evaluate),
    )


def _check_combinations(own: WhatToShip, parsed: Mapping[str, Any]) -> None:
    if "output" not in parsed and "push_to" not in parsed:
        raise MaterializeError("ship needs a place to write to", "pass --output DIR, or --push-to REPO")
    if parsed.get("dry_run"):
        raise MaterializeError("ship has no dry run", "see the pick with materialize compare")
    if own.convert and own.quantize == "fp8":
        raise MaterializeError("--quantize fp8 and --convert are two ways to a smaller model", "give one of them")
    text = " ".join(own.convert)
    for name in ("model", "output") if "convert" in parsed else ():
        if f"{{{name}}}" not in text and f"MATERIALIZE_{name.upper()}" not in text:
            raise MaterializeError(
                f"--convert has no {{{name}}}", "give a command such as 'python w4a16.py {model} {output}'"
            )
