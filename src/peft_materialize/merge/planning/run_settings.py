"""All that the adapters' runs change or leave in doubt besides tensors. A hit needs it too, so it reads no weights."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.files.hashing import digests
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.side_files import unexplained_weights
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.formats.architecture.configs import (
    Config,
    for_text_model,
    text_settings,
    with_changes,
    without_token_ids,
)
from peft_materialize.formats.architecture.lookup import completed_config
from peft_materialize.formats.quantization.on_load import OnLoad
from peft_materialize.merge.inputs.adapters.config import AdapterConfig
from peft_materialize.merge.inputs.adapters.files import AdapterFiles
from peft_materialize.merge.inputs.adapters.reading import read_config
from peft_materialize.merge.inputs.base import Base
from peft_materialize.merge.inputs.prompt import unserved_parts
from peft_materialize.merge.inputs.tokenizer import has_vocabulary, special_token, token_id
from peft_materialize.merge.inputs.trainers import sentence_transformers, swift
from peft_materialize.merge.inputs.trainers.format import Prompt, RunFacts

from .audits import quantization
from .audits.lineage import held_by_base, merge_trained_on, missing_stages
from .further_layers import can_scale, unscaled_layers
from .run_config import compare_configs
from .run_quantization import choose_on_load


@dataclass
class RunSettings:
    config_changes: Config = field(default_factory=dict)
    on_load: OnLoad | None = None
    added_tokens: list[str] = field(default_factory=list)
    modules: dict[str, InputFile] = field(default_factory=dict)
    regrouped: bool = False  # some adapter has Unsloth's layout of experts
    expected: Config = field(default_factory=dict)
    expected_is_recorded: bool = False
    # Settings that are carried over only if they change no shape, which takes the model's layout to tell.
    unproven_changes: Config = field(default_factory=dict)
    scales_modules: bool = False  # --scale reaches a trained layer among `modules`
    prompt: Prompt | None = None
    borrowed: list[dict[str, InputFile]] = field(default_factory=list)  # of each adapter
    extra_weights: list[list[InputFile]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def files(self) -> list[InputFile]:
        """What the merge reads besides the base's and the adapters' own files."""
        groups = [self.modules.values(), *(files.values() for files in self.borrowed), *self.extra_weights]
        return [file for group in groups for file in group]

    def contents(self, base: Base) -> dict[str, Any]:
        """For the key: only what changes the output. `files` must have been hashed."""
        in_base = {name: file for name, file in base.side_files.items() if sentence_transformers.FILES.fullmatch(name)}
        found = {
            "config": self.config_changes,
            "settings": self.unproven_changes,
            "scaled_modules": self.scales_modules,
            "unquantized": self.on_load and self.on_load.skipped is not None and [sorted(self.on_load.skipped)],
            "added_tokens": self.added_tokens,
            "modules": digests(self.modules) != digests(in_base) and digests(self.modules),
            "regrouped_experts": self.regrouped,
            "system_prompt": self.prompt and self.prompt.system,
            "side_files": any(self.borrowed) and list(map(digests, self.borrowed)),
            "extra_weights": any(self.extra_weights) and [[file.sha256 for file in one] for one in self.extra_weights],
        }
        return {name: value for name, value in found.items() if value}


def read_run_settings(base: Base, adapters: Sequence[AdapterFiles], recipe: Recipe) -> RunSettings:
    settings = RunSettings(findings=list(base.location.findings))
    configs = [read_config(files) or AdapterConfig({}, files.label) for files in adapters]
    if recipe.combine:
        _refuse_other_settings(base, adapters)
    for files, config in zip(adapters, configs, strict=True):
        run = files.run
        if not recipe.combine:  # the output is the last stage's model
            settings.expected = {}
            if run.config is not None:
                settings.config_changes, settings.unproven_changes = {}, {}
        settings.findings += [*run.findings, *(files.location.findings if files.location else ())]
        settings.findings += _unused_files(run, base)
        _carry_config(settings, base, run)
        settings.added_tokens += [token for token in run.added_tokens if token not in settings.added_tokens]
        settings.modules = run.modules or settings.modules
        settings.prompt = run.prompt or (None if has_vocabulary(files.side_files) else settings.prompt)
        settings.borrowed.append(files.borrowed)
        settings.extra_weights.append(files.extra_weights)
        settings.regrouped |= bool(config.get("grouped_experts"))
    settings.findings += unserved_parts(settings.prompt, base.side_files, *(files.side_files for files in adapters))
    settings.on_load = choose_on_load(base, adapters[0], configs[0], recipe.base_quantization)
    settings.findings += _audit_stages(base, adapters, configs, settings.on_load, recipe)
    for name in unscaled_layers(base, adapters, recipe.scale, bool(recipe.combine)):
        if can_scale(name, base) and not recipe.combine:
            settings.scales_modules = True
        else:
            message = f"{name} was trained too, and is copied from the last adapter, whatever the scales"
            settings.findings.append(finding("dense-not-combined", message))
    tasks = [str(configs[-1].task), *map(str, base.config.get("architectures") or ())]
    if any(map(is_classifier, tasks)):
        padding = classifier_padding(with_changes(base.config, settings.config_changes), base, adapters)
        settings.config_changes = with_changes(settings.config_changes, padding)
    if others := unexplained_weights(base.location, base.files):
        message = f"weights beside the base's own were not copied: {', '.join(others[:12])}"
        settings.findings.append(finding("base-extras", message))
    return settings


def _audit_stages(
    base: Base, adapters: Sequence[AdapterFiles], configs: list[AdapterConfig], on_load: OnLoad | None, recipe: Recipe
) -> Iterator[Finding]:
    kind, asked = on_load.kind if on_load else "none", recipe.base_quantization
    on_the_base = len(adapters) if recipe.combine else 1
    yield from held_by_base(base, adapters, recipe.scale)
    for index, (files, config) in enumerate(zip(adapters, configs, strict=True)):
        merge = merge_trained_on(files, config, recipe.hub_only)
        yield from missing_stages(base, files, merge, [] if recipe.combine else adapters[:index])
        if index >= on_the_base:
            yield from quantization.later_stage(files, merge, kind, bool(asked))
    if base.quantization:
        yield from quantization.other_quantized_base(base, adapters[0])
    if base.quantization or (asked == "none" and quantization.any_had_floats(adapters[on_the_base:])):
        return
    for files in adapters[:on_the_base]:
        yield from quantization.first_stage(files, kind, bool(asked))
    yield from quantization.signs_of_quantization(base, adapters[0], configs[0], asked)


def _unused_files(run: RunFacts, base: Base) -> Iterator[Finding]:
    by_folder = defaultdict(list)
    for folder, name in run.unused:
        if name not in base.side_files and folder != base.label:  # a copy of the base's own, such as its code
            by_folder[folder].append(name)
    for folder, names in by_folder.items():
        yield finding("unused-files", f"{folder} also holds {', '.join(names[:12])}, which the merge does not use")


def _carry_config(settings: RunSettings, base: Base, run: RunFacts) -> None:
    stated, label = run.config, run.config_label
    if stated is None and run.text_changes:
        text = text_settings(completed_config(base.config))
        changes = dict(run.text_changes)
        if scaling := changes.pop("rope_scaling", None):
            scaling = swift.with_rope_factor(scaling, changes.get("max_position_embeddings"), text)
            kind = {"rope_type": scaling["type"]} if "type" in scaling else {}
            own = {key: value for key, value in scaling.items() if key != "type"}
            changes["rope_parameters"] = (text.get("rope_parameters") or {}) | kind | own
        stated, label = with_changes(base.config, for_text_model(base.config, changes)), "the run's arguments"
    if stated is None:
        return
    try:
        found = compare_configs(base.config, stated)
    except MaterializeError as error:
        message = f"{label} could not be compared with the base's config: {error.message}"
        settings.findings.append(finding("unreadable-settings", message))
        return
    settings.config_changes = with_changes(settings.config_changes, found.carried)
    settings.unproven_changes = with_changes(settings.unproven_changes, found.unproven)
    settings.expected |= found.expected
    settings.expected_is_recorded = run.record is not None
    if found.named:
        message = f"{label} differs from the base's config, which the output keeps: {'; '.join(found.named[:8])}"
        settings.findings.append(finding("settings-differ", message))


def _refuse_other_settings(base: Base, adapters: Sequence[AdapterFiles]) -> None:
    """For --combine, among the runs whose settings are known."""
    if len({files.run.prompt.system for files in adapters if files.run.prompt}) > 1:
        raise MaterializeError("the runs were trained with different system prompts", "combine runs with the same one")
    known: list[tuple[str, Config]] = []
    for files in adapters:
        if files.run.config is not None or files.run.text_changes:
            _carry_config(own := RunSettings(), base, files.run)
            changes = with_changes(own.config_changes, own.unproven_changes)
            known.append((files.label, without_token_ids(text_settings(changes) | changes)))
    for (first, ours), (second, theirs) in itertools.pairwise(known):
        if fields := [key for key in ours | theirs if ours.get(key) != theirs.get(key) and not key.endswith("_config")]:
            raise MaterializeError(
                f"{first} and {second} give models that differ in {fields[0]}", "combine runs with the same settings"
            )


def is_classifier(task: str) -> bool:
    return task == "SEQ_CLS" or task.endswith("SequenceClassification")


def classifier_padding(config: Config, base: Base, adapters: Sequence[AdapterFiles]) -> Config:
    """A classifier scores the last token that is not padding. Trainer takes that id from the tokenizer."""
    own = [files.side_files for files in adapters if special_token(files.side_files, "pad_token")]
    stated = text_settings(config).get("pad_token_id")
    if adapters[-1].run.config is not None and stated is not None:  # the run has said what its model had
        return {}
    files = {**base.side_files, **(own[-1] if own else {})}
    index = token_id(files, special_token(files, "pad_token")) if own or stated is None else None
    return for_text_model(config, {} if index in (None, stated) else {"pad_token_id": index})
