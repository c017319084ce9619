"""Joins what the stages' runs changed besides tensors. A hit needs this too, so it reads no weights."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.formats.architecture.configs import (
    Config,
    for_text_model,
    text_settings,
    with_changes,
    without_token_ids,
)
from peft_materialize.merge.inputs.adapters.files import AdapterFiles
from peft_materialize.merge.inputs.base import Base
from peft_materialize.merge.inputs.scan.checkpoint import Checkpoint
from peft_materialize.merge.inputs.tokenizer import special_token, token_id
from peft_materialize.merge.inputs.trainers.trainer import RunFacts

from .audits import quantization
from .audits.lineage import held_by_base, merge_trained_on, missing_stages, missing_stated_stages
from .further_layers import layers_not_combined
from .run_config import compare_configs, config_from_arguments
from .run_input import read_input_settings
from .run_quantization import choose_on_load
from .spec import RunSettings


@dataclass(frozen=True)
class JoinedRuns:
    """What the runs of all stages come to."""

    settings: RunSettings
    base_quantization: str | None  # whether the flag or the checkpoint gave it, the output is the same
    expected: Config  # the vocabulary size and weight tying of training, which the saved tensors must match
    findings: list[Finding]


@dataclass(frozen=True)
class _ConfigChanges:
    """How a run's config differs from the base's. The fields are those of `run_config.Differences`."""

    carried: Config = field(default_factory=dict)
    unproven: Config = field(default_factory=dict)
    expected: Config = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


def read_run_settings(
    base: Base, checkpoints: Sequence[Checkpoint], recipe: Recipe, tokenizer: Mapping[str, InputFile] | None
) -> JoinedRuns:
    """Return the settings of the merged model, and the findings about what could not be carried over.

    `tokenizer` has the files of --tokenizer.
    """
    adapters = [checkpoint.adapter for checkpoint in checkpoints]
    changes = [_config_changes(base, checkpoint.run) for checkpoint in checkpoints]
    if recipe.combine:
        _refuse_other_settings(checkpoints, changes)
    joined = _joined_changes(checkpoints, changes, is_combined=bool(recipe.combine))
    stages = [(checkpoint.run, checkpoint.adapter.side_files) for checkpoint in checkpoints]
    input_settings, of_input = read_input_settings(stages, base.side_files, tokenizer)
    on_load = choose_on_load(base, checkpoints[0], recipe.base_quantization)
    tokens = (token for checkpoint in checkpoints for token in checkpoint.run.added_tokens)
    settings = RunSettings(
        config=joined.carried,
        settings=joined.unproven,
        added_tokens=tuple(dict.fromkeys(tokens)),
        input=input_settings,
        states_padding=_states_padding(base, checkpoints, joined.carried),
        unquantized=tuple(sorted(on_load.skipped)) if on_load and on_load.skipped is not None else None,
        quantized_experts=checkpoints[0].run.quantized_experts if on_load else None,
    )
    kind = on_load.kind if on_load else None
    findings = [
        *joined.findings,
        *of_input,
        *_audit_stages(base, checkpoints, kind or "none", recipe),
        *layers_not_combined(base, adapters, recipe.merge_options()),
    ]
    return JoinedRuns(settings, kind, joined.expected, findings)


def _joined_changes(
    checkpoints: Sequence[Checkpoint], changes: list[_ConfigChanges], is_combined: bool
) -> _ConfigChanges:
    """Stages in order give the last one's model, so a stage that states its whole config replaces the earlier ones'."""
    joined = _ConfigChanges()
    for checkpoint, own in zip(checkpoints, changes, strict=True):
        if not is_combined:
            joined = dataclasses.replace(joined, expected={})
            if checkpoint.run.config is not None:
                joined = _ConfigChanges(findings=joined.findings)
        joined = _ConfigChanges(
            carried=with_changes(joined.carried, own.carried),
            unproven=with_changes(joined.unproven, own.unproven),
            expected=joined.expected | own.expected,
            findings=joined.findings + own.findings,
        )
    return joined


def _config_changes(base: Base, run: RunFacts) -> _ConfigChanges:
    stated = run.config
    label = run.config_label
    if stated is None and run.config_changes:
        stated = config_from_arguments(base.config, run.config_changes)
        label = "the run's arguments"
    if stated is None:
        return _ConfigChanges()
    try:
        found = compare_configs(base.config, stated)
    except MaterializeError as error:
        message = f"{label} could not be compared with the base's config: {error.message}"
        return _ConfigChanges(findings=[finding("unreadable-settings", message)])
    findings = []
    if found.named:
        message = f"{label} differs from the base's config, which the output keeps: {'; '.join(found.named[:8])}"
        findings.append(finding("settings-differ", message))
    return _ConfigChanges(found.carried, found.unproven, found.expected, findings)


def _refuse_other_settings(checkpoints: Sequence[Checkpoint], changes: list[_ConfigChanges]) -> None:
    """Refuse to combine runs that are known to have had different settings."""
    if len({checkpoint.run.prompt.system for checkpoint in checkpoints if checkpoint.run.prompt}) > 1:
        raise MaterializeError("the runs were trained with different system prompts", "combine runs with the same one")
    for first_run, second_run in itertools.pairwise(checkpoint.run for checkpoint in checkpoints):
        for name in ("template_defaults", "image_limits"):
            if getattr(first_run, name) != getattr(second_run, name):
                raise MaterializeError(
                    f"the runs differ in their {name.replace('_', ' ')}", "combine runs with the same settings"
                )
    known = []
    for checkpoint, own in zip(checkpoints, changes, strict=True):
        if checkpoint.run.config is not None or checkpoint.run.config_changes:
            fields = with_changes(own.carried, own.unproven)
            known.append((checkpoint.label, without_token_ids(text_settings(fields) | fields)))
    for (first, ours), (second, theirs) in itertools.pairwise(known):
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name) and not name.endswith("_config"):
                raise MaterializeError(
                    f"{first} and {second} give models that differ in {name}", "combine runs with the same settings"
                )


def _audit_stages(base: Base, checkpoints: Sequence[Checkpoint], kind: str, recipe: Recipe) -> Iterator[Finding]:
    """Check that each stage is merged into the weights that it was trained on. `kind` is how the base is quantized."""
    asked = recipe.base_quantization
    on_the_base = checkpoints if recipe.combine else checkpoints[:1]
    on_earlier_stages = checkpoints[len(on_the_base) :]
    yield from held_by_base(base, checkpoints, recipe.scale)
    yield from missing_stated_stages(base, checkpoints, bool(recipe.combine))
    for index, checkpoint in enumerate(checkpoints):
        trained_on = merge_trained_on(checkpoint, recipe.hub_only)
        earlier = [] if recipe.combine else checkpoints[:index]
        yield from missing_stages(base, checkpoint, trained_on, earlier)
        if index >= len(on_the_base):
            yield from quantization.later_stage(checkpoint, trained_on, kind, bool(asked))
    if base.quantization:
        yield from quantization.other_quantized_base(base, checkpoints[0])
        return
    if asked == "none" and quantization.any_had_floats(on_earlier_stages):
        return
    for checkpoint in on_the_base:
        yield from quantization.first_stage(checkpoint, kind, bool(asked))
    yield from quantization.signs_of_quantization(base, checkpoints[0], asked)


def is_classifier(task: str) -> bool:
    """Return whether PEFT's task, or a model's class, is that of a sequence classifier."""
    return task == "SEQ_CLS" or task.endswith("SequenceClassification")


def _states_padding(base: Base, checkpoints: Sequence[Checkpoint], changes: Config) -> bool:
    """Return whether the last run's config has a pad id of its own, which a classifier must keep."""
    if checkpoints[-1].run.config is None:
        return False
    config = with_changes(base.config, changes)
    if text_settings(config).get("pad_token_id") is None:
        return False
    adapters = [checkpoint.adapter for checkpoint in checkpoints]
    return with_changes(config, padding_of_tokenizer(config, base, adapters)) != config


def padding_of_tokenizer(config: Config, base: Base, adapters: Sequence[AdapterFiles]) -> Config:
    """Return the change that gives a classifier's config its tokenizer's pad id, as Trainer does.

    A classifier scores the last token that is not padding.
    """
    saved = [adapter.side_files for adapter in adapters if special_token(adapter.side_files, "pad_token")]
    stated = text_settings(config).get("pad_token_id")
    if not saved and stated is not None:
        return for_text_model(config, {})
    files = {**base.side_files, **(saved[-1] if saved else {})}
    index = token_id(files, special_token(files, "pad_token"))
    return for_text_model(config, {} if index in (None, stated) else {"pad_token_id": index})
