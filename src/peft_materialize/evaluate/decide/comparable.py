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


def _has_inputs(row: Row, outcome: Outcome) -> bool:
    """Within one results folder, a row with other inputs is outdated."""
    return bool(row.label) and not outcome.some_inputs


def mixtures(rows: Sequence[Row]) -> list[Finding]:
    """Each way in which the competing rows differ, other than by their checkpoints and scales."""
    scored = [(row, one.outcome) for row in rows for one in row.current if one.outcome.status == "ok"]
    trained = [(row, outcome) for row, outcome in scored if not row.is_base]
    # Each trait gives the rows that should agree, and the value in which they should.
    traits: list[tuple[str, str, Sequence[tuple[Row, Outcome]], Callable[[Row, Outcome], tuple[object, object]]]] = [
        ("mixed-runs", "training runs", trained, lambda row, one: ((row.results, one.run), one.run_place)),
        ("mixed-rows", "commands", scored, lambda _, one: (one.evaluation, one.command)),
        ("mixed-rows", "versions of the command's files", [pair for pair in scored if _has_inputs(*pair)],
         lambda _, one: ((one.evaluation, *one.command, *sorted(one.inputs)), one.inputs)),
        ("mixed-rows", "bases or merge options", [pair for pair in trained if not pair[1].base_id],
         lambda row, one: ((row.results, one.run), one.options_id)),
    ]  # fmt: skip
    findings = []
    for code, what, among, trait in traits:
        first: dict[object, tuple[str, object]] = {}
        for row, outcome in among:
            peers, value = trait(row, outcome)
            name, expected = first.setdefault(peers, (row.name, value))
            if value != expected:
                findings.append(finding(code, f"the table mixes {what}: {row.name} and {name} differ"))
                break
    return findings


def is_base_of(base: Row, trained: Row) -> bool:
    ours, theirs = ({one.outcome.base_id for one in row.current if one.outcome.base_id} for row in (base, trained))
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
