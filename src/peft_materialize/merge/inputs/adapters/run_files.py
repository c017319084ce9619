"""Accounting for all that lies beside an adapter: each file is used, known to be harmless, or named."""

import re
from collections.abc import Callable, Collection, Sequence

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.files.publish import MANIFEST
from peft_materialize.common.findings import finding
from peft_materialize.common.locations.location import Subfolder
from peft_materialize.common.locations.side_files import holds_weights, is_usual_model_file
from peft_materialize.formats.quantization.settings import find_settings
from peft_materialize.formats.tensors.files import is_whole_weights_file
from peft_materialize.formats.tensors.sources import Tensors
from peft_materialize.merge.inputs.borrowed import SIDE_FOLDERS
from peft_materialize.merge.inputs.roles import MODEL_COPY, is_harmless
from peft_materialize.merge.inputs.trainers import TRAINERS
from peft_materialize.merge.inputs.trainers.format import RunFacts
from peft_materialize.merge.inputs.trainers.llama_factory import value_head
from peft_materialize.merge.inputs.trainers.peft import TRAINED_WEIGHTS

from .extra_weights import SUFFIXES, role_of
from .record import RECORD, read_trainer_record

_OUR_OWN = {MANIFEST, "sweep.json"}  # the mark of a merge, and of a sweep's results
_ONE_OF_MANY = re.compile(r"-\d+-of-\d+\.|^consolidated\b")  # a shard of a copy of the model


def _is_harmless_folder(folder: Subfolder) -> bool:
    try:
        names = folder.files
    except PermissionError:
        return False
    if folder.name.rpartition("/")[2] in SIDE_FOLDERS:
        names = [name for name in names if not is_usual_model_file(name)]
    return bool(_OUR_OWN & {*names}) or all(is_harmless(name) and not holds_weights(name) for name in names)


def _note_weights(folder: Subfolder, name: str, facts: RunFacts, read_adapter: Callable[[], Tensors]) -> None:
    may_be_copy = bool(MODEL_COPY.fullmatch(name))
    if (file := folder.peek(name)) is None:
        if not may_be_copy:
            message = f"{folder.label}/{name} may hold trained weights, and was never downloaded"
            facts.findings.append(finding("download-incomplete", message))
        return
    if may_be_copy and not is_whole_weights_file(file):  # it is still being written, or a sweep has kept only its name
        return
    role = "weights" if name == TRAINED_WEIGHTS else role_of(file, read_adapter)
    facts.judged.append(file)
    if role == "weights":
        facts.extra_weights.append((folder, name))
    elif role == "value head":
        facts.findings.append(value_head(file.label))
    elif role == "unclear" and not may_be_copy:
        facts.unused.append((folder.label, name))


def read_run_files(
    folders: Sequence[Subfolder], used: Collection[str], read_adapter: Callable[[], Tensors], record: InputFile | None
) -> RunFacts:
    """`used` names the adapter's own files. Of several folders, the later ones' word wins, and any over `record`."""
    facts = RunFacts(record=record)
    for folder in folders:
        facts.record = folder.open(RECORD) if RECORD in folder.files else facts.record
        known = {*used, *(name for trainer in TRAINERS for name in trainer.read_run(folder, facts))}
        known |= {f"{other.label.removeprefix(f'{folder.label}/').partition('/')[0]}/" for other in folders}
        for name in [*folder.files, *(f"{name}/" for name in folder.folders)]:
            if name in known or is_usual_model_file(name) or (is_harmless(name) and not MODEL_COPY.fullmatch(name)):
                continue
            if name.endswith(SUFFIXES) and not _ONE_OF_MANY.search(name):
                _note_weights(folder, name, facts, read_adapter)
            elif not (name.endswith("/") and _is_harmless_folder(folder / name[:-1])):
                facts.unused.append((folder.label, name))
    if facts.record:
        try:
            stated = read_trainer_record(facts.record)
            facts.config, facts.config_label = stated.config, facts.record.label
            facts.architecture = stated.architecture
        except MaterializeError as error:
            facts.findings.append(finding("unreadable-settings", f"{error.message}, so it was not used"))
            facts.record = None
    if facts.config is not None:
        facts.quantization = find_settings(facts.config, {}) or facts.quantization
    return facts
