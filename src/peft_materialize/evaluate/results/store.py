"""An evaluation's scores, read from its files once and then kept beside them.

.scores.msgpack    the scores and samples, with the size and time of each file that they came from
.answers.jsonl     each sample's prompt, answer and expected answer, shortened, for the report
.items.json        in a race: all items in the evaluation's folder, and those asked for in each round's
"""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
from msgspec import UNSET, Struct
from msgspec.structs import replace

from peft_materialize.common.files.disk import list_files, replace_file
from peft_materialize.common.findings import finding
from peft_materialize.common.findings.catalogue.scores import OF_FILES
from peft_materialize.evaluate.harnesses import is_score_file, read_files

from .directions import lower_by_name
from .folders import named_evaluations
from .outcome import Outcome
from .scores import AnswerCounts, Id, Items, Score, Scores, join_parts, missing_items, sorted_ids

_SCORES = ".scores.msgpack"
_ANSWERS = ".answers.jsonl"
_ITEMS = ".items.json"
_READERS_REVISION = 1  # raise it when the readers find more, so that files that are still there are read again
Texts = tuple[str, str, str]  # the prompt, the answer and the expected answer


class _Stored(Struct, tag="scores_v1"):
    files: dict[str, tuple[int, int]]  # the size and the time of each file that was read
    scores: Scores
    readers_revision: int = 0


def _pack(array: Any) -> tuple[str, bytes]:
    return array.dtype.str, array.tobytes()


def _unpack(_: type, packed: Any) -> Any:
    return np.frombuffer(packed[1], packed[0])


def _score_files(folder: Path) -> dict[str, tuple[int, int]]:
    of_others = tuple(f"{other.name}/" for other in named_evaluations(folder))
    files = {}
    for name in list_files(folder):
        if is_score_file(name) and not name.startswith(of_others):
            with suppress(FileNotFoundError):
                status = (folder / name).stat()
                files[name] = status.st_size, status.st_mtime_ns
    return files


def _recall(folder: Path) -> _Stored | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.msgpack.decode((folder / _SCORES).read_bytes(), type=_Stored, dec_hook=_unpack)
    return None


@contextmanager
def _new_answers(folder: Path) -> Iterator[IO[str]]:
    draft = folder / f".{os.urandom(8).hex()}.tmp"
    try:
        file = draft.open("x")
    except OSError:  # a folder that may only be read
        file = Path(os.devnull).open("w")  # noqa: SIM115
    try:
        with file:
            yield file
        if draft.exists() and draft.stat().st_size:
            draft.replace(folder / _ANSWERS)
    finally:
        with suppress(OSError):
            draft.unlink()


def read_scores(folder: Path) -> Scores:
    """Return the scores in a folder. A file that appears or changes is read, and deleting one loses no score."""
    files = _score_files(folder)
    stored = _recall(folder)
    can_learn_more = stored and stored.readers_revision < _READERS_REVISION and files == stored.files
    if stored and files.items() <= stored.files.items() and not can_learn_more:
        return stored.scores
    with _new_answers(folder) as answers:
        scores = read_files(folder, list(files), answers)
    # A file may be unreadable only here, for lack of an extra package, so that result is not stored.
    is_unreadable = any(found.code == "scores-unreadable" for found in scores.findings)
    if stored and can_learn_more and is_unreadable:
        return stored.scores
    if stored and stored.files.keys() - files.keys():
        for name, old in stored.scores.metrics.items():
            if name not in scores.metrics or (scores.metrics[name].value == old.value and old.samples):
                scores.metrics[name] = old
        files = stored.files | files
    with suppress(OSError):  # a folder that may only be read is parsed each time
        if files and not is_unreadable:
            kept = _Stored(files, scores, _READERS_REVISION)
            replace_file(folder / _SCORES, msgspec.msgpack.encode(kept, enc_hook=_pack))
    return scores


def read_answers(folder: Path, outcome: Outcome, wanted: Collection[tuple[str, Id]]) -> dict[tuple[str, Id], Texts]:
    """Return the texts of the wanted samples, by task and id."""
    found: dict[tuple[str, Id], Texts] = {}
    for part in outcome.parts or ["."]:
        with suppress(OSError), (folder / part / _ANSWERS).open("rb") as lines:
            for task, item, prompt, answer, expected in map(json.loads, lines):
                if (task, item) in wanted:
                    found.setdefault((task, item), (prompt, answer, expected))
    return found


def write_items(folder: Path, items: Items) -> None:
    """Store the ids that an evaluation has, or that a round was asked for."""
    replace_file(folder / _ITEMS, json.dumps(items).encode())


def read_items(folder: Path) -> Items:
    """Return the ids that `write_items` stored in the folder, if any."""
    try:
        return msgspec.json.decode((folder / _ITEMS).read_bytes(), type=Items)
    except FileNotFoundError:
        return {}


def _flat(items: Items) -> set[tuple[str, Id]]:
    return {(task, item) for task, ids in items.items() for item in ids}


def without(items: Items, others: Items) -> Items:
    """Return the items that are not among `others`."""
    left = {task: sorted_ids(set(ids) - set(others.get(task, ()))) for task, ids in items.items()}
    return {task: ids for task, ids in left.items() if ids}


def _rounds(folder: Path, outcome: Outcome) -> Iterator[tuple[Items, Scores]]:
    for part in outcome.parts or ():
        yield read_items(folder / part), read_scores(folder / part)


def attempted_items(folder: Path, outcome: Outcome) -> Items:
    """Those that a race's rounds have asked for or got. One that came back unscored is not asked for again."""
    found: dict[str, set[Id]] = {}
    for asked, scores in _rounds(folder, outcome):
        for task, ids in (*asked.items(), *scores.items.items()):
            found.setdefault(task, set()).update(ids)
    return {task: sorted_ids(ids) for task, ids in found.items()}


def _raced_scores(folder: Path, outcome: Outcome) -> Scores:
    """Join the rounds, and check that each returned the items that it was asked for."""
    rounds = list(_rounds(folder, outcome))
    everything = _flat(read_items(folder))
    parts = [scores for _, scores in rounds]
    findings = []
    for asked, scores in rounds:
        # {items} is one list for all of a command's tasks, so an id may come back under any of them.
        returned = _flat(scores.items)
        wanted_ids = {item for _, item in _flat(asked)}
        unasked = {item for _, item in returned} - wanted_ids
        missing = missing_items(asked, scores) if scores.metrics else None  # with none at all, the row has no score
        if unasked:
            message = f"the command was given {len(wanted_ids)} ids, and scored {len(unasked)} others"
            findings.append(finding("wrong-items" if missing else "items-ignored", message))
        elif missing:
            findings.append(missing)
        if returned >= everything:
            parts = [scores]
    whole = parts[0] if len(parts) == 1 else join_parts(parts)
    return replace(whole, findings=[*whole.findings, *findings])


def scores_of(folder: Path, outcome: Outcome) -> Scores:
    """Return an evaluation's scores, under their full names."""
    scores = _raced_scores(folder, outcome) if outcome.parts else read_scores(folder)
    if not outcome.parts:
        scores = _with_noted(scores, outcome)
    return scores.named(outcome.evaluation) if outcome.evaluation else scores


def _with_noted(scores: Scores, outcome: Outcome) -> Scores:
    """An older release kept its scores in outcome.json alone. Where their files are gone, those stand."""
    noted = {}
    for name, value in outcome.metrics.items():
        is_lower = True if name in outcome.lower_is_better else None
        is_lower = False if name in (outcome.higher_is_better or ()) else is_lower
        score = Score(value, (outcome.stderr or {}).get(name), (outcome.n or {}).get(name), is_lower)
        noted[name.removeprefix(f"{outcome.evaluation}/") if outcome.evaluation else name] = score
    return replace(scores, metrics=noted | scores.metrics)


def with_answers(outcome: Outcome, counts: AnswerCounts) -> Outcome:
    """Put the counts of empty and cut-off answers into the outcome."""
    cut_off = UNSET if counts.cut_off is None else counts.cut_off
    token_limit = counts.token_limit or UNSET
    return replace(outcome, answers=counts.total, empty=counts.empty, cut_off=cut_off, token_limit=token_limit)


def with_scores(outcome: Outcome, scores: Scores) -> Outcome:
    """Put the scores into the outcome. A row that lacks some items shows none, which could be taken for full ones."""
    # The server's counts stand where the harness does not log why an answer ended.
    if scores.answers and (scores.answers.cut_off is not None or outcome.cut_off is UNSET):
        outcome = with_answers(outcome, scores.answers)
    metrics = scores.metrics if outcome.is_evaluated else {}
    lower = {name: lower_by_name(name) if score.is_lower is None else score.is_lower for name, score in metrics.items()}
    return replace(
        outcome.with_findings(scores.findings, replacing=OF_FILES),
        metrics={name: score.value for name, score in metrics.items()},
        stderr={name: score.stderr for name, score in metrics.items() if score.stderr is not None},
        n={name: score.n for name, score in metrics.items() if score.n},
        lower_is_better=[name for name, is_lower in lower.items() if is_lower],
        higher_is_better=[name for name, is_lower in lower.items() if is_lower is False],
    )
