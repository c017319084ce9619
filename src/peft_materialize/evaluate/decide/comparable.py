"""Rows of earlier sweeps stay in the table, where they could be taken for comparable with the rest, or for current."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import InputFile, LocalFile, sha256_of
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.bucket import BucketFile
from peft_materialize.common.locations.locate import folder_at
from peft_materialize.common.locations.side_files import holds_weights
from peft_materialize.common.options.places import Place
from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.results.outcome import Outcome
from peft_materialize.evaluate.results.rows import Row
from peft_materialize.merge.inputs.inventory import find_adapter_file
from peft_materialize.merge.manifest import read_manifest

# A trait gives the rows that should agree with this one, and the value in which they should.
Trait = Callable[[Row, Outcome], tuple[object, object]]


def _first_mixture(scored: Sequence[tuple[Row, Outcome]], trait: Trait, code: str, what: str) -> list[Finding]:
    first: dict[object, tuple[str, object]] = {}
    for row, outcome in scored:
        peers, value = trait(row, outcome)
        name, expected = first.setdefault(peers, (row.name, value))
        if value != expected:
            return [finding(code, f"the table mixes {what}: {row.name} and {name} differ")]
    return []


def mixtures(rows: Sequence[Row]) -> list[Finding]:
    """Return each way in which the competing rows differ, other than by their checkpoints and scales."""
    scored = [(row, part.outcome) for row in rows for part in row.current if part.outcome.status == "ok"]
    trained = [(row, outcome) for row, outcome in scored if not row.is_base]
    full_models = [(row, outcome) for row, outcome in trained if not outcome.base_id]
    # Within one results folder, a row with another command or other inputs is outdated, and is not among these.
    of_several = [(row, outcome) for row, outcome in scored if row.label]

    def run(row: Row, outcome: Outcome) -> tuple[object, object]:
        return (row.results, outcome.run), outcome.run_place

    def command(_: Row, outcome: Outcome) -> tuple[object, object]:
        return outcome.evaluation, outcome.command

    def files(_: Row, outcome: Outcome) -> tuple[object, object]:
        return (outcome.evaluation, *outcome.command, *sorted(outcome.inputs)), outcome.inputs

    def options(row: Row, outcome: Outcome) -> tuple[object, object]:
        return (row.results, outcome.run), outcome.options_id

    return [
        *_first_mixture(trained, run, "mixed-runs", "training runs"),
        *_first_mixture(of_several, command, "mixed-rows", "commands"),
        *_first_mixture(of_several, files, "mixed-rows", "versions of the command's files"),
        *_first_mixture(full_models, options, "mixed-rows", "bases or merge options"),
    ]


def is_base_of(base: Row, trained: Row) -> bool:
    ours = {part.outcome.base_id for part in base.current if part.outcome.base_id}
    theirs = {part.outcome.base_id for part in trained.current if part.outcome.base_id}
    return not (ours and theirs) or bool(ours & theirs)


def _evaluated_weights(checkpoint: Place, folder: Path) -> Iterator[tuple[InputFile, str]]:
    """The checkpoint's files of weights, with the digests that they had."""
    contents = manifest.contents if (manifest := read_manifest(folder)) else {}
    files = contents.get("model") or (contents.get("adapters") or [{}])[-1]
    location = folder_at(checkpoint, Progress())
    yield from ((location.open(name), digest) for name, digest in files.items() if holds_weights(name))
    if "weights" in files and isinstance(checkpoint, Path) and checkpoint.is_file():
        yield LocalFile(checkpoint), files["weights"]
    elif "weights" in files and (found := find_adapter_file(location)):
        yield found.folder.open(str(found.adapter_file)), files["weights"]


def was_saved_again(outcome: Outcome, folder: Path) -> bool:
    """Whether its checkpoint now holds other weights. Only files that were written since are read."""
    since_ns = datetime.fromisoformat(outcome.started).timestamp() * 1e9
    with suppress(OSError, MaterializeError):  # it is gone, or on another machine
        for file, digest in _evaluated_weights(outcome.path, folder):
            if isinstance(file, LocalFile | BucketFile) and file.modified_ns > since_ns:
                file.recall_digest()
                if sha256_of(file) != digest:
                    return True
    return False
