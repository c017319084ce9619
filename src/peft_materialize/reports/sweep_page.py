"""What the report of a sweep shows."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..decide.compare import Row, compare
from ..decide.significance import mismatch
from ..decide.verdict import Verdict
from ..manifest import read_manifest
from ..results.digits import distinct_format, with_error
from ..results.directions import Directions
from ..results.losses import read_losses
from ..results.readers.metrics import Scores, read_scores
from ..results.samples import Sample
from ..results.table import readable, table
from . import charts
from .charts import Chart, Datum, chart

_ANSWERS_SHOWN = 10  # for each metric, of the better ones and of the worse


@dataclass(frozen=True)
class Changed:
    """The answers that moved one way between the base and the best."""

    way: str
    count: int
    shown: list[tuple[str, Sample, Sample]]  # the id, the base's and the best's, the largest changes first


def _metric_chart(verdict: Verdict, rows: list[Row]) -> Chart | None:
    show = distinct_format(one.value for one in verdict.rows.values())
    series: dict[str, list[Datum]] = defaultdict(list)
    bases = []
    for row in rows:
        name, step, status = row.record.name, row.record.step, row.record.status
        if one := verdict.rows.get(name):
            title = f"{name}: {with_error(show(one.value), one.stderr)}"
            datum = Datum(step, one.value, one.stderr, title, verdict.standing(name))
        else:
            datum = Datum(step, None, title=f"{name}: {'no score' if status == 'ok' else status}")
        if not row.is_base:
            series[row.record.series].append(datum)
        elif one:
            bases.append(datum)
    return chart(series, bases) if series else None


def _changed_answers(verdict: Verdict, scores_of: Callable[[str], Scores]) -> list[Changed]:
    if not verdict.best or not verdict.base or not verdict.rows[verdict.best].samples:
        return []
    before, after = (scores_of(name).samples.get(verdict.metric) for name in (verdict.base, verdict.best))
    if not before or not after or mismatch(before, after):
        return []
    moves = {key: after[key].value - sample.value for key, sample in before.items()}
    # A perplexity's samples are log-likelihoods, which rise as it falls: the score's own move gives the sign.
    lead = verdict.rows[verdict.best].value - verdict.rows[verdict.base].value
    sign = (-1 if verdict.lower_is_better else 1) * (-1 if lead * sum(moves.values()) < 0 else 1)
    changed = []
    for way, side in (("better", sign), ("worse", -sign)):
        keys = sorted((key for key in moves if side * moves[key] > 0), key=lambda key: -abs(moves[key]))
        changed.append(Changed(way, len(keys), [(key, before[key], after[key]) for key in keys[:_ANSWERS_SHOWN]]))
    return changed


def _loss_charts(rows: list[Row]) -> dict[str, Chart]:
    """A checkpoint has the whole history up to its step, so each run's latest one is read."""
    by_run: dict[str, list[Row]] = defaultdict(list)
    for row in sorted((row for row in rows if not row.is_base), key=lambda row: -row.record.step):
        by_run[row.record.run or ""].append(row)
    series: dict[str, dict[str, list[Datum]]] = defaultdict(dict)
    for run, latest_first in sorted(by_run.items()):
        found = (read_losses(row.record.path, row.folder) for row in latest_first)
        for name, points in next(filter(None, found), {}).items():
            series[name][run] = [Datum(step, loss) for step, loss in points]
    return {name: chart(lines) for name, lines in series.items()}


def _row_warnings(rows: list[Row]) -> list[str]:
    """Rows with the same warning share one."""
    names: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        record, manifest = row.record, read_manifest(row.folder)
        failure = [f"{record.status}: {record.error}"] if record.error else []
        for warning in failure + record.warnings + (manifest.warnings if manifest and not row.is_base else []):
            names[warning].append(record.name)
    return [f"{', '.join(rows)}: {warning}" for warning, rows in names.items()]


def sweep_page(folders: Sequence[Path], directions: Directions) -> dict[str, Any]:
    comparison = compare(folders, directions)
    rows, by_name = comparison.rows, {row.record.name: row for row in comparison.rows}
    scores_of = functools.lru_cache(4)(lambda name: read_scores(by_name[name].folder, with_texts=True))
    header, *cells = readable(table([row.record for row in rows]))
    for row, line in zip(rows, cells, strict=True):
        for column, name in enumerate(header):
            if line[column] is not None:
                line[column] = with_error(str(line[column]), (row.record.stderr or {}).get(name))
    return {
        "folders": folders,
        "warnings": comparison.warnings + _row_warnings(rows),
        "metrics": [
            (verdict, _metric_chart(verdict, rows), _changed_answers(verdict, scores_of))
            for verdict in comparison.verdicts.values()
        ],
        "losses": _loss_charts(rows),
        "header": header,
        "cells": cells,
        "frame": charts,
    }
