"""Opening the merge that an engine is to hold, and naming it so that another process opens the very same one."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

import msgspec

from peft_materialize.common.errors import EnvironmentFailure, MaterializeError, os_errors
from peft_materialize.common.files.digests import digest_of
from peft_materialize.common.findings import Finding
from peft_materialize.common.locations.locate import locate
from peft_materialize.common.locations.location import Location
from peft_materialize.common.options.declaration import flag_of, parse_options
from peft_materialize.common.options.parsers import parse_switch
from peft_materialize.common.options.recipe import OPTIONS, Recipe, make_recipe
from peft_materialize.common.progress import Progress
from peft_materialize.merge.inputs.base import open_base
from peft_materialize.merge.inputs.scan.checkpoint import Checkpoint
from peft_materialize.merge.pipeline import open_merge
from peft_materialize.merge.planning.adapter_merge import AdapterMerge
from peft_materialize.merge.planning.base_alone import BaseAlone
from peft_materialize.merge.planning.operation import Operation
from peft_materialize.merge.planning.resolve import with_absolute_paths

Options = dict[str, Any]
OF_ONE_MERGE = [name for name, one in OPTIONS.items() if one.of_one_merge]
IN_SWEEP = "in_sweep"  # no flag sets it, but a sweep must pass it on: its step 0 may equal the base
_LOGIT_CHECK = ("verify", "tolerance", "prompts")


class MergeSpec(TypedDict):
    """A merge in plain values. Tensors cannot be sent to an engine's workers, so each of them merges for itself."""

    options: Options
    key: str
    labels: list[str]


def open_for_serving(options: Mapping[str, Any], progress: Progress, may_verify: bool = False) -> Operation:
    """Without an adapter or a model, it is the base. Its inputs are hashed, so it has a key."""
    in_sweep = parse_switch(options.get(IN_SWEEP, False), IN_SWEEP)
    options = {name: value for name, value in options.items() if name != IN_SWEEP}
    given = parse_options(OPTIONS, options)
    barred = ("output", "push_to", "dry_run", *(() if may_verify else ("verify",)))
    if found := [name for name in barred if given.get(name)]:
        raise MaterializeError(
            f"a merge inside vLLM writes nothing, so {found[0]} does not apply",
            "drop it; materialize verify --url checks a server" if found[0] == "verify" else "drop it",
        )
    with os_errors():
        if given.get("adapter") or given.get("model"):
            operation: Operation = open_merge(dataclasses.replace(make_recipe(options), in_sweep=in_sweep), progress)
        else:
            operation = BaseAlone(with_absolute_paths(Recipe(**given)), progress)
        operation.hash_inputs()
    return operation


def refuse_options_without_merge(options: Options) -> None:
    found = [name for name in (*OF_ONE_MERGE, "verify") if options.get(name) is not None]
    if found and not (options.get("adapter") or options.get("model")):
        raise MaterializeError(f"{flag_of(found[0])} does not apply to the base alone", "add --adapter, or drop it")


def _plain_options(recipe: Recipe) -> Options:
    """Those that are not at their default, as JSON holds them. A logit check has been made by then."""
    values = {name: value for name, one in OPTIONS.items() if (value := getattr(recipe, name)) != one.default}
    values = {name: value for name, value in values.items() if name not in _LOGIT_CHECK}
    if all(scale == 1 for scale in recipe.scale):
        values.pop("scale", None)
    if recipe.in_sweep:
        values[IN_SWEEP] = True
    plain: Options = msgspec.to_builtins(values, enc_hook=str, str_keys=True)
    return plain


def absolute(text: str) -> str:
    """For a process with another working folder. A name that is no path here stays as it is."""
    path = os.path.expanduser(text)  # noqa: PTH111 (Path's raises on ~nobody)
    return str(Path(path).absolute()) if os.path.exists(path) else text  # noqa: PTH110


def spec_of(operation: Operation) -> MergeSpec:
    """Inputs from the Hub are named by their downloaded folders, so that no swap depends on the network."""
    recipe, options = operation.recipe, _plain_options(operation.recipe)
    if isinstance(operation, AdapterMerge):
        options["base"] = _where(operation.inputs.base.location)
        options["adapter"] = list(map(_on_this_machine, operation.inputs.adapters, recipe.adapter))
    elif recipe.base:
        options["base"] = _where(open_base(locate(recipe.base, recipe, Silent())).location)
    if "model" in options:
        options["model"] = absolute(options["model"])
    return MergeSpec(options=options, key=operation.key, labels=operation.labels)


def _where(location: Location) -> str:
    """One that is read by range, as from a bucket, has no folder."""
    return str(location.path or location.label)


def _on_this_machine(adapter: Checkpoint, text: str) -> str:
    return str(adapter.location.path) if adapter.commit and adapter.location else absolute(text)


def options_in_key(recorded: Options, contents: Mapping[str, Any]) -> Options:
    """As the flags spell them, which `contents` does not always."""
    return {name: recorded.get(name) for name in contents["options"]}


def base_digest(contents: Mapping[str, Any]) -> str:
    return digest_of(contents.get("base"))


def reopen(spec: MergeSpec) -> Operation:
    """The merge that another process has checked. That one has also reported its findings."""
    operation = open_for_serving(spec["options"], Silent())
    if operation.key != spec["key"]:
        raise EnvironmentFailure(f"{operation.labels[-1]} changed after it was checked", "wait until it is saved")
    return operation


class Silent(Progress):
    """Says nothing, and keeps the findings for whoever asked for the merge."""

    def __init__(self) -> None:
        super().__init__()
        self.findings: list[Finding] = []

    def on_finding(self, finding: Finding) -> None:
        if finding not in self.findings:
            self.findings.append(finding)
