"""`compare`: the verdicts on the rows of one or more results folders."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from ..errors import MaterializeError
from ..results.directions import Directions, lower_by_name, read_directions, spellings
from ..results.names import short_names
from ..results.readers.metrics import is_about_noise, read_scores
from ..results.records import BASE, Record, records_by_folder, with_directions, with_noise
from .comparable import is_base_of, mixtures, was_saved_again
from .significance import Measurement
from .verdict import Verdict, judge


@dataclass(frozen=True)
class Row:
    record: Record  # with several results folders, its name and its run start with its folder's name
    folder: Path
    is_base: bool


@dataclass(frozen=True)
class Comparison:
    rows: list[Row]
    verdicts: dict[str, Verdict]
    warnings: list[str]


def _rows(results: Path, label: str | None) -> list[Row]:
    if not (records := records_by_folder(results)):
        state = "holds no sweep's results" if results.is_dir() else "is not a folder"
        raise MaterializeError(f"{results} {state}", "pass a sweep's --results")
    rows, stated = [], read_directions(results)
    for folder, stored in records.items():
        record = with_directions(with_noise(stored, folder), stated)
        if label:
            run = f"{label}--{record.run}" if record.run else label
            record = replace(record, name=f"{label}--{record.name}", run=run)
        rows.append(Row(record, folder, stored.name == BASE))
    return rows


def _is_lower(metric: str, rows: list[Row], stated: Directions) -> bool | None:
    if (said := stated.is_lower(metric)) is not None:
        return said
    # A row says what its name suggests unless it knows better, so one that says otherwise is believed.
    found = {True for row in rows if metric in row.record.lower_is_better}
    found |= {False for row in rows if metric in (row.record.higher_is_better or ())}
    return next(iter(found - {lower_by_name(metric)}), lower_by_name(metric))


def _chosen(names: list[str], wanted: Sequence[str]) -> list[str]:
    for one in wanted:
        if not any(one in spellings(name) for name in names):
            raise MaterializeError(f"no row has the metric {one}", f"the metrics are: {', '.join(names) or 'none'}")
    return [name for name in names if not wanted or set(wanted) & set(spellings(name))]


def _candidates(rows: list[Row]) -> list[Row]:
    """The checkpoints, each once. Adding a run or --scales to a sweep renames its rows, and the old ones stay."""
    by_model = {}
    for row in sorted((row for row in rows if not row.is_base), key=lambda row: row.record.started):
        record = row.record
        by_model[row.folder.parent, record.path, record.identity or record.name, *record.command] = record.name
    names = set(by_model.values())
    return [row for row in rows if row.record.name in names]


def _verdict(metric: str, measured: dict[str, Measurement], rows: list[Row], stated: Directions) -> Verdict:
    having = [row for row in rows if row.record.name in measured]
    bases = {row.folder.parent: row.record for row in having if row.is_base}
    shared = next(iter(bases.values()), None)  # for a folder that has no base of its own
    base_of, unfit = {}, {}
    for row in _candidates(having):
        name, base = row.record.name, bases.get(row.folder.parent, shared)
        base_of[name] = base.name if base and is_base_of(base, row.record) else None
        if base and not base_of[name]:
            unfit[name] = base.name
    verdict = judge(metric, _is_lower(metric, having, stated), measured, base_of)
    verdict.unscored = [row.record.name for row in rows if row.record.name not in measured]
    if verdict.best in unfit:
        verdict.warnings.append(
            f"{verdict.best} is not compared with {unfit[verdict.best]}, which had another base, first stage or merge "
            "options. Sweep it with --include-base"
        )
    return verdict


def compare(folders: Sequence[Path], stated: Directions, wanted: Sequence[str] = ()) -> Comparison:
    labels = short_names(folders)
    rows = [row for results, label in labels.items() for row in _rows(results, label if len(labels) > 1 else None)]
    scored = [row for row in rows if row.record.status == "ok"]
    names = {name for row in scored for name in row.record.metrics}
    metrics = _chosen(sorted(name for name in names if not is_about_noise(name, names)), wanted)
    measured: dict[str, dict[str, Measurement]] = {metric: {} for metric in metrics}
    for row in scored:
        record, found = row.record, read_scores(row.folder)
        for metric in record.metrics.keys() & measured.keys():
            value = record.metrics[metric]
            samples = found.samples.get(metric) if found.metrics.get(metric) == value else None
            noise = (record.stderr or {}).get(metric), (record.n or {}).get(metric)
            measured[metric][record.name] = Measurement(value, *noise, samples)
    verdicts = {metric: _verdict(metric, by_name, rows, stated) for metric, by_name in measured.items()}
    warnings = mixtures(
        trained=[row.record for row in scored if not row.is_base], bases=[row.record for row in scored if row.is_base]
    )
    warnings += [
        f"{row.record.path} was saved again, so the scores of {row.record.name} are those of other weights. "
        "Sweep it again"
        for row in scored
        if any(verdict.best == row.record.name for verdict in verdicts.values())
        and was_saved_again(row.record, row.folder)
    ]
    warnings += [f"no row has the metric {name}, whose direction was given" for name in stated.unknown_among(names)]
    warnings += dict.fromkeys(one for verdict in verdicts.values() for one in verdict.warnings)
    return Comparison(rows, verdicts, warnings)
