"""All that the adapters' runs change or leave in doubt besides tensors. A hit needs it too, so it reads no weights."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..adapters.config import AdapterConfig
from ..adapters.files import AdapterFiles
from ..adapters.reading import read_config
from ..adapters.trainers import sentence_transformers
from ..adapters.trainers.format import RunFacts
from ..architecture.configs import Config, for_text_model, text_settings, with_changes, without_token_ids
from ..architecture.lookup import completed_config
from ..checkpoints.base import Base
from ..checkpoints.tokenizer import special_token, token_id
from ..errors import MaterializeError
from ..options.recipe import Recipe
from ..quantization.on_load import OnLoad
from ..sources.side_files import holds_weights, unexplained_weights
from ..storage.digests import InputFile, sha256_of
from ..storage.hashing import digests
from .lineage import lineage_warnings
from .run_config import compare_configs
from .run_quantization import choose_on_load, quantization_warnings


@dataclass
class RunSettings:
    config_changes: Config = field(default_factory=dict)
    on_load: OnLoad | None = None
    added_tokens: list[str] = field(default_factory=list)
    modules: dict[str, InputFile] = field(default_factory=dict)
    regrouped: bool = False  # some adapter has Unsloth's layout of experts
    expected: Config = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def contents(self, base: Base) -> dict[str, Any]:
        """For the key: only what changes the output. The modules' files must have been hashed."""
        in_base = {name: file for name, file in base.side_files.items() if sentence_transformers.FILES.fullmatch(name)}
        found = {
            "config": self.config_changes,
            "unquantized": self.on_load and self.on_load.skipped is not None and [sorted(self.on_load.skipped)],
            "added_tokens": self.added_tokens,
            "modules": digests(self.modules) != digests(in_base) and digests(self.modules),
            "regrouped_experts": self.regrouped,
        }
        return {name: value for name, value in found.items() if value}


def read_run_settings(base: Base, adapters: Sequence[AdapterFiles], recipe: Recipe) -> RunSettings:
    settings = RunSettings()
    configs = [read_config(files) or AdapterConfig({}, files.label) for files in adapters]
    if recipe.combine:
        _refuse_other_settings(base, adapters)
    for files, config in zip(adapters, configs, strict=True):
        run = files.run
        if not recipe.combine:  # the output is the last stage's model
            settings.expected = {}
            settings.config_changes = settings.config_changes if run.config is None else {}
        settings.warnings += [*run.warnings, *_unused_files(run, base)]
        _carry_config(settings, base, run)
        settings.added_tokens += [token for token in run.added_tokens if token not in settings.added_tokens]
        settings.modules = run.modules or settings.modules
        settings.regrouped |= bool(config.get("grouped_experts"))
    settings.on_load = choose_on_load(base, adapters[0], configs[0], recipe)
    settings.warnings += quantization_warnings(base, adapters, configs, settings.on_load, recipe)
    settings.warnings += lineage_warnings(base, adapters, configs, recipe)
    settings.warnings += _modules_taken_whole(base, adapters, recipe)
    tasks = [str(configs[-1].task), *map(str, base.config.get("architectures") or ())]
    if any(map(is_classifier, tasks)):
        padding = classifier_padding(with_changes(base.config, settings.config_changes), base, adapters)
        settings.config_changes = with_changes(settings.config_changes, padding)
    if others := unexplained_weights(base.location, base.files):
        settings.warnings.append(f"weights beside the base's own were not copied: {', '.join(others[:12])}")
    return settings


def _unused_files(run: RunFacts, base: Base) -> Iterator[str]:
    by_folder = defaultdict(list)
    for folder, name in run.unused:
        if name not in base.side_files and folder != base.label:  # a copy of the base's own, such as its code
            by_folder[folder].append(name)
    for folder, names in by_folder.items():
        yield (
            f"{folder} also holds {', '.join(names[:12])}, which the merge does not use. If that is part of the "
            "trained model, the output lacks it; if not, move it away"
        )


def _carry_config(settings: RunSettings, base: Base, run: RunFacts) -> None:
    stated, label = run.config, run.config_label
    if stated is None and run.text_changes:
        text = text_settings(completed_config(base.config))
        changes = dict(run.text_changes)
        if scaling := changes.pop("rope_scaling", None):
            kind = {"rope_type": scaling["type"]} if "type" in scaling else {}
            own = {key: value for key, value in scaling.items() if key != "type"}
            changes["rope_parameters"] = (text.get("rope_parameters") or {}) | kind | own
        stated, label = with_changes(base.config, for_text_model(base.config, changes)), "the run's arguments"
    if stated is None:
        return
    try:
        found = compare_configs(base.config, stated)
    except MaterializeError as error:
        settings.warnings.append(f"{label} could not be compared with the base's config: {error.message}")
        return
    settings.config_changes = with_changes(settings.config_changes, found.carried)
    settings.expected |= found.expected
    if found.named:
        settings.warnings.append(
            f"{label} differs from the base's config, which the output keeps: {'; '.join(found.named[:8])}"
        )


def _refuse_other_settings(base: Base, adapters: Sequence[AdapterFiles]) -> None:
    """For --combine, among the runs whose settings are known."""
    known: list[tuple[str, Config]] = []
    for files in adapters:
        if files.run.config is not None or files.run.text_changes:
            _carry_config(own := RunSettings(), base, files.run)
            known.append((files.label, without_token_ids(text_settings(own.config_changes) | own.config_changes)))
    for (first, ours), (second, theirs) in itertools.pairwise(known):
        if fields := [key for key in ours | theirs if ours.get(key) != theirs.get(key) and not key.endswith("_config")]:
            raise MaterializeError(
                f"{first} and {second} give models that differ in {fields[0]}", "combine runs with the same settings"
            )


def _modules_taken_whole(base: Base, adapters: Sequence[AdapterFiles], recipe: Recipe) -> Iterator[str]:
    """sentence-transformers' further layers are copied as files."""
    if not recipe.combine and set(recipe.scale) == {1}:
        return
    holders = [base.side_files, *(files.run.modules for files in adapters)]
    for name in sorted({name for modules in holders[1:] for name in modules if holds_weights(name)}):
        if len({sha256_of(modules[name]) for modules in holders if name in modules}) > 1:
            yield f"{name} was trained too, and is copied from the last adapter: --scale and --combine do not reach it"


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
