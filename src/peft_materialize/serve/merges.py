"""Opening the merge that an engine is to hold, and describing it so that another process opens the very same one."""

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

Options = dict[str, Any]  # the merge flags' values, by their Python names
OF_ONE_MERGE = [name for name, option in OPTIONS.items() if option.of_one_merge]  # such as `adapter` and `scale`
IN_SWEEP = "in_sweep"  # no flag sets it, but a sweep must pass it on: its step 0 may equal the base
_OF_LOGIT_CHECK = ("verify", "tolerance", "prompts")


class MergeSpec(TypedDict):
    """A merge in plain values. Tensors cannot be sent to an engine's workers, so each of them merges for itself."""

    options: Options
    key: str
    labels: list[str]


class Silent(Progress):
    """Shows nothing, and keeps the findings for whoever asked for the merge."""

    def __init__(self) -> None:
        super().__init__()
        self.findings: list[Finding] = []

    def on_finding(self, finding: Finding) -> None:
        if finding not in self.findings:
            self.findings.append(finding)


def open_for_serving(options: Mapping[str, Any], progress: Progress, may_verify: bool = False) -> Operation:
    """Open the merge that the options name, or the base alone. Its inputs are hashed, so that it has a key."""
    in_sweep = parse_switch(options.get(IN_SWEEP, False), IN_SWEEP)
    options = {name: value for name, value in options.items() if name != IN_SWEEP}
    given = parse_options(OPTIONS, options)
    for name in ("output", "push_to", "dry_run"):
        if given.get(name):
            raise _writes_nothing(name, "drop it")
    if given.get("verify") and not may_verify:
        raise _writes_nothing("verify", "drop it; materialize verify --url checks a server")
    operation: Operation
    with os_errors():
        if given.get("adapter") or given.get("model"):
            operation = open_merge(dataclasses.replace(make_recipe(options), in_sweep=in_sweep), progress)
        else:
            operation = BaseAlone(with_absolute_paths(Recipe(**given)), progress)
        operation.hash_inputs()
    return operation


def _writes_nothing(option: str, hint: str) -> MaterializeError:
    return MaterializeError(f"a merge inside vLLM writes nothing, so {option} does not apply", hint)


def refuse_options_without_merge(options: Options) -> None:
    """Raise if an option such as `scale` is given for the base alone."""
    if options.get("adapter") or options.get("model"):
        return
    for name in (*OF_ONE_MERGE, "verify"):
        if options.get(name) is not None:
            raise MaterializeError(f"{flag_of(name)} does not apply to the base alone", "add --adapter, or drop it")


def spec_of(operation: Operation) -> MergeSpec:
    """Describe an open merge. Inputs from the Hub are named by their downloaded folders, so no swap needs the Hub."""
    recipe = operation.recipe
    options = _plain_options(recipe)
    if isinstance(operation, AdapterMerge):
        options["base"] = _folder_or_url(operation.inputs.base.location)
        options["adapter"] = list(map(_checkpoint_on_this_machine, operation.inputs.adapters, recipe.adapter))
    elif recipe.base:
        base = open_base(locate(recipe.base, recipe, Silent()))
        options["base"] = _folder_or_url(base.location)
    if "model" in options:
        options["model"] = absolute(options["model"])
    return MergeSpec(options=options, key=operation.key, labels=operation.labels)


def reopen(spec: MergeSpec) -> Operation:
    """Open the merge that another process has checked. That one has also reported its findings."""
    operation = open_for_serving(spec["options"], Silent())
    if operation.key != spec["key"]:
        raise EnvironmentFailure(f"{operation.labels[-1]} changed after it was checked", "wait until it is saved")
    return operation


def absolute(text: str) -> str:
    """Make a path absolute, for a process with another working folder. A name that is no path here stays as it is."""
    path = os.path.expanduser(text)  # noqa: PTH111 (Path's raises on ~nobody)
    if os.path.exists(path):  # noqa: PTH110 (Path's raises on a long name)
        return str(Path(path).absolute())
    return text


def options_in_key(recorded: Options, contents: Mapping[str, Any]) -> Options:
    """Return the options that are part of a merge's key, spelled as the flags are, which `contents` is not always."""
    return {name: recorded.get(name) for name in contents["options"]}


def base_digest(contents: Mapping[str, Any]) -> str:
    """Return a digest of the base's part of a merge's key."""
    return digest_of(contents.get("base"))


def _plain_options(recipe: Recipe) -> Options:
    """Return the options that are not at their default, as JSON holds them. Any logit check has been made by then."""
    values = {}
    for name, option in OPTIONS.items():
        value = getattr(recipe, name)
        if value != option.default and name not in _OF_LOGIT_CHECK:
            values[name] = value
    if all(scale == 1 for scale in recipe.scale):
        values.pop("scale", None)
    if recipe.in_sweep:
        values[IN_SWEEP] = True
    plain: Options = msgspec.to_builtins(values, enc_hook=str, str_keys=True)
    return plain


def _folder_or_url(location: Location) -> str:
    """Return a location's folder. One that is read by range, as from a bucket, has only its label."""
    return str(location.path or location.label)


def _checkpoint_on_this_machine(checkpoint: Checkpoint, text: str) -> str:
    if checkpoint.commit and checkpoint.location:  # it is from the Hub
        return str(checkpoint.location.path)
    return absolute(text)
