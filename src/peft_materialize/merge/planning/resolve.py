"""Turns scanned checkpoints and the options into the spec of a merge."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import LocalFile
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.location import Subfolder
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.common.progress import Progress
from peft_materialize.formats.architecture.configs import Config
from peft_materialize.merge.inputs.adapters.reading import read_config
from peft_materialize.merge.inputs.base import Base, with_weights_from
from peft_materialize.merge.inputs.model_files import left_behind, listed, unused_weights
from peft_materialize.merge.inputs.roles import Role
from peft_materialize.merge.inputs.scan.checkpoint import Checkpoint, scan_adapter
from peft_materialize.merge.inputs.scan.listing import make_entry
from peft_materialize.merge.inputs.scan.settle import settle_with_base
from peft_materialize.merge.inputs.scan.tokenizers import open_given_tokenizer

from .earlier_stages import with_earlier_stages
from .find_base import find_base, refuse_swapped
from .run_quantization import with_named_bases_quantization
from .run_settings import read_run_settings
from .spec import AdapterSpec, how_to_run


@dataclass(frozen=True)
class Inputs:
    """The resolved inputs of a merge of adapters."""

    spec: AdapterSpec
    recipe: Recipe  # with any earlier stages that were added
    adapters: tuple[Checkpoint, ...]  # the checkpoints that the spec's adapters were taken from
    findings: tuple[Finding, ...]  # about the inputs. They are worked out on every run, also for a hit
    # The vocabulary size and weight tying from the training config, which the saved tensors must match.
    expected: Config
    base_was_chosen: bool  # whether a checkpoint decided on other weights than --base alone gives

    @property
    def base(self) -> Base:
        """The base as the trainer had it in memory."""
        return self.spec.loaded_base


def scan_adapters(recipe: Recipe, progress: Progress) -> list[Checkpoint]:
    """Scan each --adapter, and refuse the options that apply to none of them."""
    refuse_swapped(recipe)
    checkpoints = [scan_adapter(text, recipe, progress) for text in recipe.adapter]
    _check_adapter_name(checkpoints, recipe.adapter_name)
    _check_lora_flags(checkpoints, recipe)
    return _with_outside_extra_weights(checkpoints, recipe)


def resolve(recipe: Recipe, checkpoints: list[Checkpoint], progress: Progress, by_range: bool) -> Inputs:
    """Find the base, finish the scans with it, and read the runs' settings.

    `by_range` leaves the weights of a base on the Hub there, unless they have been downloaded already.
    """
    found = find_base(checkpoints[0], recipe, progress, by_range)
    with_stages = with_earlier_stages(found.base, checkpoints, recipe, progress)
    if with_stages is not None:
        inputs = resolve(with_stages, scan_adapters(with_stages, progress), progress, by_range)
        added = ", ".join(with_stages.adapter[: -len(checkpoints)])
        note = finding(
            "stage-added", f"{checkpoints[0].label} was trained on a merge of {added}, which is applied first"
        )
        return dataclasses.replace(inputs, findings=(*inputs.findings, note))

    base = _with_moved_base(found.base, checkpoints)
    tokenizer = open_given_tokenizer(recipe, progress)
    checkpoints = [settle_with_base(checkpoint, base, tokenizer) for checkpoint in checkpoints]
    checkpoints[0] = with_named_bases_quantization(checkpoints[0], base, recipe, progress)
    run = read_run_settings(base, checkpoints, recipe, tokenizer)

    effective = dataclasses.replace(recipe, base_quantization=run.base_quantization)
    effective = effective.for_base(is_quantized=bool(base.quantization or run.base_quantization))
    spec = AdapterSpec(
        base=dataclasses.replace(base, is_moved=False),
        adapters=tuple(checkpoint.adapter for checkpoint in checkpoints),
        options=effective.merge_options(),
        run=dataclasses.replace(run.settings, moved_base=base.is_moved),
        how=how_to_run(recipe, base),
    )
    findings = [*findings_of_base(found.base), *(item for checkpoint in checkpoints for item in checkpoint.findings)]
    findings += run.findings
    if not base.is_moved:
        findings += found.findings
    return Inputs(spec, recipe, tuple(checkpoints), tuple(findings), run.expected, found.is_pinned or base.is_moved)


def findings_of_base(base: Base) -> list[Finding]:
    """Name what lies in the base's folder and does not travel."""
    folder = Subfolder(base.location)
    findings = [*base.location.findings, *left_behind(folder, base.files)]
    others = unused_weights(folder, base.files)
    if others:
        findings.append(finding("base-extras", f"weights beside the base's own were not copied: {listed(others)}"))
    return findings


def with_absolute_paths(recipe: Recipe) -> Recipe:
    """Make the paths of --extra-weights and --tokenizer mean the same files in any process, and later.

    A file of extra weights that is not found from the working folder is looked for in each checkpoint.
    """
    if recipe.hub_only:
        return recipe
    extra_weights = [
        _absolute(text) if os.path.isfile(text) and not recipe.in_sweep else text  # noqa: PTH113
        for text in map(os.path.expanduser, recipe.extra_weights)
    ]
    tokenizer = recipe.tokenizer
    if tokenizer and os.path.isdir(tokenizer):  # noqa: PTH112 (Path's raises on a long name)
        tokenizer = os.path.realpath(tokenizer)
    return dataclasses.replace(recipe, extra_weights=tuple(extra_weights), tokenizer=tokenizer)


def _absolute(text: str) -> str:
    """Only the folder is resolved, so that a link in the Hub's cache keeps its name."""
    path = Path(text)
    return str(path.parent.resolve() / path.name)


def _with_outside_extra_weights(checkpoints: list[Checkpoint], recipe: Recipe) -> list[Checkpoint]:
    """Give the last adapter each file of --extra-weights that lies in no checkpoint."""
    *earlier, last = checkpoints
    for text in recipe.extra_weights:
        holders = [last] if recipe.in_sweep else checkpoints
        if any(_has_extra_weights(checkpoint, text) for checkpoint in holders):
            continue
        if recipe.hub_only or not text.startswith("/") or not Path(text).is_file():
            raise MaterializeError(
                f"--extra-weights: {text} is no file, and is not in {last.label}",
                "give its path, or its name in the checkpoint",
            )
        name = f"{len(last.adapter.extra_weights)}-{Path(text).name}"
        extra_weights = {**last.adapter.extra_weights, name: LocalFile(Path(text))}
        entry = make_entry(text, last.label, (Role.EXTRA_WEIGHTS, "--extra-weights names it"))
        adapter = dataclasses.replace(last.adapter, extra_weights=extra_weights)
        last = dataclasses.replace(last, adapter=adapter, entries=(*last.entries, entry))
    return [*earlier, last]


def _has_extra_weights(checkpoint: Checkpoint, text: str) -> bool:
    if checkpoint.location is None:
        return False
    return text.removeprefix(f"{checkpoint.location.label}/").removeprefix("./") in checkpoint.adapter.extra_weights


def _check_adapter_name(checkpoints: list[Checkpoint], name: str | None) -> None:
    """--adapter-name must choose in one checkpoint at least. A first stage is often a plain folder."""
    if name is None:
        return
    for checkpoint in checkpoints:
        own_name = (checkpoint.inventory.adapter_name or "default") if checkpoint.inventory else None
        if name in (own_name, checkpoint.label.rpartition("/")[2]):
            return
        if checkpoint.adapter.shards and any(f".{name}." in key for key in checkpoint.adapter.read()):
            return
    raise MaterializeError(f"{checkpoints[-1].label} has no adapter named {name}", "drop --adapter-name")


def _check_lora_flags(checkpoints: list[Checkpoint], recipe: Recipe) -> None:
    """--lora-alpha and --lora-r describe bare files. Where there is none, they must agree with the configs."""
    flags = [("--lora-alpha", "lora_alpha", recipe.lora_alpha), ("--lora-r", "r", recipe.lora_r)]
    flags = [(flag, name, given) for flag, name, given in flags if given is not None]
    if not flags or any(checkpoint.adapter.config is None for checkpoint in checkpoints):
        return
    for checkpoint in checkpoints:
        config = read_config(checkpoint.adapter)
        for flag, name, given in flags:
            if config.get(name) and config.get(name) != given:
                raise MaterializeError(
                    f"{flag} is {given:g}, but {config.label} has {name} {config.get(name)}",
                    "drop the flag; use --scale to change the strength",
                )


def _with_moved_base(base: Base, checkpoints: list[Checkpoint]) -> Base:
    """A run that changed its base, as ReLoRA does, has saved the weights that its adapter belongs to."""
    first, *later = checkpoints
    for checkpoint in later:
        if checkpoint.run.moved_base:
            raise MaterializeError(
                f"{checkpoint.label} has its own base in {checkpoint.run.moved_base.name}, with earlier stages in it",
                "give that adapter first",
            )
    return with_weights_from(base, first.run.moved_base) if first.run.moved_base else base
