"""Finds the tokenizer, chat template or processor that a checkpoint lacks.

One that lies in the checkpoint or in its run's folder is used. One that only lies nearby may be another project's. If
it would make a difference, the user is asked for --tokenizer.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from peft_materialize.common.errors import Cancelled, EnvironmentFailure, MaterializeError
from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.locate import locate
from peft_materialize.common.locations.location import Location, MadeFile, Subfolder
from peft_materialize.common.locations.side_files import (
    GENERATION_CONFIG,
    PROCESSOR,
    TEMPLATE,
    is_tokenizer_file,
    is_usual_model_file,
    side_object,
)
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.common.progress import Progress
from peft_materialize.merge.inputs.base import CONFIG
from peft_materialize.merge.inputs.model_files import open_saved_settings
from peft_materialize.merge.inputs.overlay import overlay
from peft_materialize.merge.inputs.roles import Role
from peft_materialize.merge.inputs.tokenizer import JINJA, SETTINGS, has_template, has_vocabulary, tokenizes_alike

from .listing import TOKENIZER_FOLDERS, Entry, listed_label, make_entry
from .surroundings import Surroundings, are_same_file

Files = Mapping[str, InputFile]


class _Owner(Enum):
    """What is known about whose files a folder holds."""

    THIS_RUN = auto()
    MAYBE_THIS_RUN = auto()  # a training script may well have put them there
    ANYONE = auto()  # the user's own folder, in which the checkpoint happens to lie


@dataclass(frozen=True)
class _Candidate:
    folder: Subfolder
    owner: _Owner


def open_given_tokenizer(recipe: Recipe, progress: Progress) -> dict[str, InputFile] | None:
    """Open the files of --tokenizer. Return None if the flag was not given."""
    if recipe.tokenizer is None:
        return None
    folder = Subfolder(locate(recipe.tokenizer, recipe, progress))
    files = {name: file for name, file in open_saved_settings(folder).items() if name != GENERATION_CONFIG}
    if not files:
        raise MaterializeError(
            f"--tokenizer: {folder.label} has no tokenizer, chat template or processor",
            "pass the folder that save_pretrained wrote them to",
        )
    return files


def complete_side_files(
    label: str, own: Files, surroundings: Surroundings | None, base: Files, given: Files | None
) -> tuple[dict[str, InputFile], list[Finding]]:
    """Return the checkpoint's side files with what it lacks added, and the findings about what was left.

    `given` has the files of --tokenizer, which replace the checkpoint's own. A file that equals the base's is not
    added, since it would change the key and not the model.
    """
    files = dict(own)
    findings: list[Finding] = []
    for candidate in _candidates(surroundings) if surroundings else ():
        if given is not None and candidate.owner != _Owner.THIS_RUN:
            continue
        try:
            findings += _consider(candidate, label, files, base)
        except (Cancelled, EnvironmentFailure):
            raise
        except (OSError, MaterializeError):
            if candidate.owner != _Owner.ANYONE:
                message = f"{candidate.folder.label} may hold the tokenizer or processor of {label}, and cannot be read"
                findings.append(finding("tokenizer-above", message))
    if given is not None:
        return _replaced_by(files, given, base), []
    return files, findings


def _candidates(surroundings: Surroundings) -> Iterator[_Candidate]:
    """Yield each folder that may hold the checkpoint's tokenizer, the nearest first."""
    seen = {folder.label for folder in surroundings.side_folders}
    for candidate in _folders_near(surroundings):
        if candidate.folder.label not in seen:
            seen.add(candidate.folder.label)
            yield candidate


def _folders_near(surroundings: Surroundings) -> Iterator[_Candidate]:
    weights_folder = surroundings.weights_folder
    named = Subfolder(weights_folder.location, "", weights_folder.is_hidden)
    for folder in reversed(surroundings.outer_folders):
        yield _Candidate(folder, _Owner.THIS_RUN)
    for folder in (weights_folder, named, surroundings.root):
        yield from _tokenizer_folders_in(folder, _Owner.THIS_RUN)
    yield _Candidate(named, _Owner.THIS_RUN)
    above = surroundings.above
    if above is None:
        return
    if surroundings.is_step:
        yield _Candidate(above, _Owner.THIS_RUN if surroundings.is_in_run else _Owner.MAYBE_THIS_RUN)
    yield from _tokenizer_folders_in(above, _Owner.THIS_RUN if surroundings.run_is_marked else _Owner.MAYBE_THIS_RUN)
    if CONFIG not in above.files:
        yield _Candidate(above, _Owner.ANYONE)


def _tokenizer_folders_in(folder: Subfolder, owner: _Owner) -> list[_Candidate]:
    return [_Candidate(folder / name, owner) for name in TOKENIZER_FOLDERS if name in folder.folders]


def _consider(candidate: _Candidate, label: str, files: dict[str, InputFile], base: Files) -> list[Finding]:
    """Add to `files` what they lack, if the folder is this run's. Otherwise say what was left there."""
    folder = candidate.folder
    if candidate.owner == _Owner.ANYONE and (files or SETTINGS not in folder.files):
        return []
    offered = open_saved_settings(folder)
    findings = []
    if candidate.owner == _Owner.THIS_RUN and _has_newer_template(offered, files, base):
        message = f"{label} has the base's chat template, which is used. {folder.label} has another"
        findings.append(finding("tokenizer-above", message, f"pass --tokenizer {folder.label} if it is this run's"))
    lacking = _lacking(files, offered, base)
    if all(are_same_file(file, base.get(name)) for name, file in lacking.items()):
        return findings
    if candidate.owner == _Owner.THIS_RUN:
        files |= lacking
        return findings
    if tokenizes_alike(overlay(base, files), overlay(base, files | lacking)):
        return []
    hint = f"pass --tokenizer {folder.label} if it is this run's, and otherwise --tokenizer with the base"
    if candidate.owner == _Owner.ANYONE:
        message = f"{label} has no tokenizer, so the base's is used. {folder.label} has one"
        return [finding("tokenizer-above", message, hint)]
    message = (
        f"{label} has no {min(lacking)}. {folder.label} has one that differs from the base's, and may be another run's"
    )
    return [finding("tokenizer-unknown", message, hint)]


def _has_newer_template(offered: Files, own: Files, base: Files) -> bool:
    if JINJA not in own or JINJA not in offered:
        return False
    return are_same_file(own[JINJA], base.get(JINJA)) and not are_same_file(offered[JINJA], own[JINJA])


def _kind_of(name: str) -> str:
    """A tokenizer, a template and a processor are each taken as a whole."""
    if PROCESSOR.fullmatch(name):
        return "processor"
    if TEMPLATE.fullmatch(name):
        return "template"
    return "tokenizer" if is_tokenizer_file(name) else "other"


def _lacking(own: Files, offered: Files, base: Files) -> dict[str, InputFile]:
    """Return those of the offered files that are of a kind which `own` has none of."""
    kinds = set()
    if not any(map(PROCESSOR.fullmatch, own)):
        kinds.add("processor")
    if not has_vocabulary(own) and SETTINGS not in own:
        kinds.add("tokenizer")
    if not has_template(own):
        kinds.add("template")
    lacking = {name: file for name, file in offered.items() if _kind_of(name) in kinds}
    if "processor" in kinds and "chat_template.json" in offered and "chat_template.json" not in own:
        lacking["chat_template.json"] = offered["chat_template.json"]  # a processor's own template
    if "template" in kinds and not lacking.keys() & {SETTINGS, JINJA}:
        lacking |= _template_in_settings(offered, base)
    return lacking


def _template_in_settings(files: Files, base: Files) -> dict[str, InputFile]:
    """transformers once kept the template in the tokenizer's settings. Return it as a file, unless it is the base's."""
    template = side_object(files, SETTINGS).get("chat_template")
    if not isinstance(template, str) or template == side_object(base, SETTINGS).get("chat_template"):
        return {}
    return {JINJA: MadeFile(files[SETTINGS].label, template.encode())}


def _replaced_by(own: Files, given: Files, base: Files) -> dict[str, InputFile]:
    """Return the checkpoint's side files, with each kind that --tokenizer has taken from there."""
    kinds = {_kind_of(name) for name in given}
    if has_template(given):
        kinds.add("template")
    kept = {name: file for name, file in own.items() if _kind_of(name) not in kinds}
    if "tokenizer" in kinds and "template" not in kinds and JINJA not in kept:
        kept |= _template_in_settings(own, base)
    return kept | dict(given)


def with_side_files_listed(
    entries: list[Entry], side_files: Files, location: Location | None, is_given: bool
) -> list[Entry]:
    """Bring the roles in line with the side files that were finally taken."""
    taken = {listed_label(file, location) for file in side_files.values()}
    result = []
    for entry in entries:
        is_listed_as_taken = entry.file.role == Role.SIDE_FILE
        if entry.label in taken and not is_listed_as_taken:
            entry = entry.with_role(Role.SIDE_FILE, "the folder of the weights has none")
        elif entry.label not in taken and is_listed_as_taken and is_given and is_usual_model_file(entry.file.name):
            entry = entry.with_role(Role.IGNORED, "--tokenizer replaces it")
        result.append(entry)
    reason = "--tokenizer names its folder" if is_given else "the folder of the weights has none"
    outside = sorted(taken - {entry.label for entry in entries})
    named = location.label if location else ""
    return result + [make_entry(label, named, (Role.SIDE_FILE, reason)) for label in outside]
