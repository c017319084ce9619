"""All that the adapters' runs change or leave in doubt besides tensors. A hit needs it too, so it reads no weights."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..adapters.config import AdapterConfig
from ..adapters.files import AdapterFiles
from ..adapters.reading import read_config
from ..adapters.trainers import sentence_transformers
from ..adapters.trainers.format import RunFacts
from ..architecture.configs import Config, for_text_model, text_settings, with_changes
from ..architecture.lookup import completed_config
from ..checkpoints.base import Base
from ..checkpoints.side_files import unexplained_weights
from ..checkpoints.tokenizer import special_token, token_id
from ..errors import MaterializeError
from ..options.recipe import Recipe
from ..quantization.on_load import OnLoad, stated_on_load
from ..storage.digests import InputFile
from ..storage.hashing import digests
from .run_config import compare_configs

_QUANTIZED_NAME = re.compile(r"(?i)(?<![a-z0-9])(bnb|[48]bit|nf4|int[48]|gptq|awq)(?![a-z0-9])")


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
    for files, config in zip(adapters, configs, strict=True):
        run = files.run
        settings.warnings += [*run.warnings, *_unused_files(run, base)]
        _carry_config(settings, base, run)
        settings.added_tokens += [token for token in run.added_tokens if token not in settings.added_tokens]
        settings.modules = run.modules or settings.modules
        settings.regrouped |= bool(config.get("grouped_experts"))
    _choose_quantization(settings, base, adapters, configs[0], recipe)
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


def _choose_quantization(
    settings: RunSettings, base: Base, adapters: Sequence[AdapterFiles], config: AdapterConfig, recipe: Recipe
) -> None:
    asked, first = recipe.base_quantization, adapters[0]
    if base.quantization:
        own = stated_on_load(base.quantization)
        if asked not in (None, "none", own and own.kind):
            raise MaterializeError(
                f"--base-quantization is {asked}, but {base.label} is quantized already", "drop the flag"
            )
        return
    stated = stated_on_load(first.run.quantization)
    kind = asked or (stated.kind if stated else "none")
    if kind != "none":
        settings.on_load = OnLoad(kind, stated.skipped if stated else None)
    for files in adapters:
        theirs, run = stated_on_load(files.run.quantization), files.run
        method = run.quantization.get("quant_method") if isinstance(run.quantization, dict) else run.quantization
        if (trained_on := theirs.kind if theirs else method) and trained_on != kind:
            settings.warnings.append(
                f"{files.label} was trained on a base quantized with {trained_on}, and is merged into "
                + ("the unquantized weights" if kind == "none" else f"{kind} ones")
                + ". Pass the base as the trainer saw it"
            )
    hints = list(first.run.quantization_hints)
    named = str(config.get("base_model_name_or_path", "")).rstrip("/").rpartition("/")[2]
    if _QUANTIZED_NAME.search(named) and named != base.label.rpartition("/")[2]:
        hints.append(f"it names {named} as its base")
    if hints and not (asked or first.run.quantization or first.run.config):
        settings.warnings.append(
            f"{first.label} may have been trained on a quantized base, as in QLoRA: {hints[0]}. If so, pass "
            "--base-quantization with the run's kind, such as nf4; if not, pass --base-quantization none"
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
