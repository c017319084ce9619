"""`compare`: the verdicts on the rows of one or more results folders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from ..errors import MaterializeError
from .checkpoints import short_names
from .records import BASE, Record, read_records, with_directions, with_noise
from .scores.directions import Directions, lower_by_name, read_directions, spellings
from .scores.metrics import is_about_noise, read_scores
from .scores.significance import Measurement
from .scores.verdict import Verdict, judge


@dataclass(frozen=True)
class Row:
    record: Record  # with several results folders, its name and its run start with its folder's name
    folder: Path

    @property
    def is_base(self) -> bool:
        return self.folder.name == BASE


@dataclass(frozen=True)
class Comparison:
    rows: list[Row]
    verdicts: dict[str, Verdict]
    warnings: list[str]


def _rows(results: Path, label: str | None) -> list[Row]:
    if not (records := read_records(results)):
        state = "holds no sweep's results" if results.is_dir() else "is not a folder"
        raise MaterializeError(f"{results} {state}", "pass a sweep's --results")
    rows, stated = [], read_directions(results)
    for record in records:
        folder = results / record.name
        record = with_directions(with_noise(record, folder), stated)
        if label:
            run = f"{label}--{record.run}" if record.run else label
            record = replace(record, name=f"{label}--{record.name}", run=run)
        rows.append(Row(record, folder))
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


def _mixed(scored: list[Row]) -> list[str]:
    """Rows of earlier sweeps stay in the table, where they could be taken for comparable."""
    trained, bases = ([row.record for row in scored if row.is_base == wanted] for wanted in (False, True))
    traits: list[tuple[str, list[Record], Callable[[Record], object]]] = [
        ("training runs", [one for one in trained if not one.run], lambda record: Path(record.checkpoint).parent),
        ("commands", trained + bases, lambda record: record.command),
        ("bases or merge options", trained, lambda record: record.setup),
    ]
    return [
        f"the table mixes {what}: {other.name} and {among[0].name} differ"
        for what, among, trait in traits
        if (other := next((record for record in among if trait(record) != trait(among[0])), None))
    ]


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
    verdicts = {}
    for metric, by_name in measured.items():
        having = [row for row in scored if row.record.name in by_name]
        bases = {row.folder.parent: row.record.name for row in having if row.is_base}
        shared = next(iter(bases.values()), None)  # for a folder that has no base of its own
        base_of = {row.record.name: bases.get(row.folder.parent, shared) for row in having if not row.is_base}
        verdicts[metric] = judge(metric, _is_lower(metric, having, stated), by_name, base_of)
    warnings = _mixed(scored)
    warnings += [f"no row has the metric {name}, whose direction was given" for name in stated.unknown_among(names)]
    return Comparison(rows, verdicts, warnings + [one for verdict in verdicts.values() for one in verdict.warnings])
