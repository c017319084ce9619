"""Asks each trainer whose marker is present what its files say, and joins the answers."""

import dataclasses
from typing import Any

from peft_materialize.common.errors import Cancelled, EnvironmentFailure, MaterializeError
from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.findings import finding
from peft_materialize.common.locations.location import Subfolder
from peft_materialize.formats.quantization.on_load import stated_on_load
from peft_materialize.formats.quantization.settings import find_settings
from peft_materialize.merge.inputs.adapters.record import read_trainer_record
from peft_materialize.merge.inputs.trainers import TRAINERS
from peft_materialize.merge.inputs.trainers.trainer import RunFacts, Trainer

from .surroundings import Surroundings, settings_folder_of_run

# Two trainers' files may both state one of these, and must then agree.
_MUST_AGREE = ("quantization", "added_tokens", "base_revision", "prompt", "template_defaults")


def detect_trainers(surroundings: Surroundings) -> list[Trainer]:
    """List the trainers that have left a marker in the checkpoint or in its run's folder, or whose layout it has."""
    folders = surroundings.own_folders
    run = settings_folder_of_run(surroundings)
    if run:
        folders.append(run)
    place = surroundings.weights_folder.label.removeprefix(surroundings.root.label).lstrip("/")
    found = []
    for trainer in TRAINERS:
        places = {*trainer.adapter_places, *trainer.model_places, *trainer.shard_places}
        if place in places or any(map(trainer.detect, folders)):
            found.append(trainer)
    return found


def read_run_facts(surroundings: Surroundings, trainers: list[Trainer], record: InputFile | None) -> RunFacts:
    """Return all that the trainers state. The trainer's record, if there is one, outranks their other files."""
    stated = {trainer.name: _read_trainer(trainer, surroundings) for trainer in trainers}
    _refuse_conflicts(stated, surroundings.root.label)
    facts = RunFacts()
    for of_trainer in stated.values():
        facts = _overlaid(facts, of_trainer)
    if record:
        facts = _overlaid(facts, _read_record(record))
    if facts.config is not None:  # a whole config also lists the layers that were left unquantized
        facts = _overlaid(facts, RunFacts(quantization=find_settings(facts.config, {})))
    return facts


def _read_trainer(trainer: Trainer, surroundings: Surroundings) -> RunFacts:
    """Read the checkpoint's folders, and the run's folder if they say nothing."""
    facts = RunFacts()
    for folder in filter(trainer.detect, surroundings.own_folders):
        facts = _overlaid(facts, trainer.read(folder))
    run = settings_folder_of_run(surroundings)
    if facts == RunFacts() and run and trainer.detect(run):
        return _of_every_step(trainer.read(run))
    return facts


def _of_every_step(facts: RunFacts) -> RunFacts:
    """Drop what holds only for the adapter that lies in the run's folder itself."""
    return dataclasses.replace(facts, moved_base=None)


def _overlaid(lower: RunFacts, upper: RunFacts) -> RunFacts:
    """Return `lower` with each fact that `upper` states in place of its own. Findings add up."""
    changes = {field.name: getattr(upper, field.name) for field in dataclasses.fields(upper)}
    stated = {name: value for name, value in changes.items() if value}
    stated["findings"] = (*lower.findings, *upper.findings)
    return dataclasses.replace(lower, **stated)


def _read_record(file: InputFile) -> RunFacts:
    try:
        record = read_trainer_record(file)
    except (Cancelled, EnvironmentFailure):
        raise
    except MaterializeError as error:
        return RunFacts(findings=(finding("unreadable-settings", f"{error.message}, so it was not used"),))
    return RunFacts(config=record.config, config_label=file.label, architecture=record.architecture, record=file)


def _refuse_conflicts(stated: dict[str, RunFacts], label: str) -> None:
    for name in _MUST_AGREE:
        values = [(trainer, _comparable(facts, name)) for trainer, facts in stated.items() if getattr(facts, name)]
        for trainer, value in values[1:]:
            first_trainer, first_value = values[0]
            if value != first_value:
                raise MaterializeError(
                    f"the files of {label} disagree on the run's {name.replace('_', ' ')}: those of {first_trainer} "
                    f"say {first_value!r:.100}, and those of {trainer} say {value!r:.100}",
                    "pass --ignore-file with the file that is not this run's. --dry-run then lists the others",
                )


def _comparable(facts: RunFacts, name: str) -> Any:
    if name == "quantization":
        return quantization_kind(facts.quantization)
    return getattr(facts, name)


def quantization_kind(settings: Any) -> str | None:
    """Return the value of --base-quantization that a `quantization_config` stands for, or else its method."""
    on_load = stated_on_load(settings)
    if on_load:
        return on_load.kind
    method = settings.get("quant_method") if isinstance(settings, dict) else settings
    return str(method) if method else None


def last_file_named(folders: list[Subfolder], name: str) -> InputFile | None:
    """Open the file of this name in the last of the folders that has one."""
    holders = [folder for folder in folders if name in folder.files]
    return holders[-1].open(name) if holders else None
