"""Accounting for all that lies beside an adapter: each file is used, known to be harmless, or named."""

import re
from collections.abc import Collection, Sequence

from ..errors import MaterializeError
from ..findings import finding
from ..quantization.settings import find_settings
from ..sources.location import Subfolder
from ..sources.side_files import holds_weights, is_usual_model_file
from ..storage.digests import InputFile
from ..storage.publish import MANIFEST
from .record import read_trainer_record
from .trainers import TRAINERS
from .trainers.format import RunFacts

# What no loader reads: words, pictures, logs, scripts, scores, and second copies of the whole model.
_HARMLESS = re.compile(
    "|".join([
        r"\..*|(?i:readme|licen[sc]e|notice|thumbs\.db|desktop\.ini).*|events\.out\..*|__pycache__/",
        r".*\.(md|txt|pdf|html|ipynb|png|jpe?g|svg|gif|log|out|err|csv|tsv|jsonl|parquet|ya?ml|toml|sh|lock|gguf)",
        r"(?!modeling_).*\.py|.*(result|metric|eval|score|log|history|summary|predictions).*\.json",
        r"((ft-|hf_)?model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?|merge_manifest\.json",
        *(pattern for trainer in TRAINERS for pattern in trainer.harmless),
    ])
)  # fmt: skip
_OUR_OWN = {MANIFEST, "sweep.json"}  # the mark of a merge, and of a sweep's results


def is_harmless(name: str) -> bool:
    return bool(_HARMLESS.fullmatch(name))


def _is_harmless_folder(folder: Subfolder) -> bool:
    try:
        names = folder.files
    except PermissionError:
        return False
    return bool(_OUR_OWN & {*names}) or all(is_harmless(name) and not holds_weights(name) for name in names)


def read_run_files(folders: Sequence[Subfolder], used: Collection[str], record: InputFile | None = None) -> RunFacts:
    """`used` names the adapter's own files. Of several folders, the later ones' word wins, and any over `record`."""
    facts = RunFacts(record=record)
    for folder in folders:
        known = {*used, *(name for trainer in TRAINERS for name in trainer.read_run(folder, facts))}
        known |= {f"{other.label.removeprefix(f'{folder.label}/').partition('/')[0]}/" for other in folders}
        unknown = [
            name
            for name in [*folder.files, *(f"{name}/" for name in folder.folders)]
            if not (name in known or is_harmless(name) or is_usual_model_file(name))
            and not (name.endswith("/") and _is_harmless_folder(folder / name[:-1]))
        ]
        facts.unused += [(folder.label, name) for name in unknown]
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
