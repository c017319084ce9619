"""Whether empty and cut-off answers may have decided the pick.

A checkpoint that thinks for longer can lose to the token limit, and not to its rivals.
"""

import math
from collections.abc import Collection, Iterator, Mapping

from peft_materialize.common.findings import Finding, finding
from peft_materialize.evaluate.results.names import listed
from peft_materialize.evaluate.results.rows import Row
from peft_materialize.evaluate.results.scores import AnswerCounts

from .columns import Columns
from .pick import Decision
from .verdict import Verdict

_CRITICAL_Z = 2.33  # one-sided at 1%: a smaller difference between two shares of lost answers may be chance


def _counts_of(row: Row, metrics: Collection[str]) -> AnswerCounts:
    """Add up the answers of the row's evaluations that give these metrics."""
    counts = AnswerCounts()
    for evaluated in row.current:
        outcome = evaluated.outcome
        if not evaluated.scores.metrics.keys().isdisjoint(metrics):
            if outcome.answers:  # they may be the server's, which knows why each answer ended
                counts += AnswerCounts(
                    outcome.answers, outcome.empty or 0, outcome.cut_off or None, outcome.token_limit or None
                )
            elif evaluated.scores.answers:
                counts += evaluated.scores.answers
    return counts


def _excess_share(counts: AnswerCounts, reference: AnswerCounts, only_empty: bool = False) -> float:
    """Return by how much its share of lost answers exceeds the reference's, or 0 if that may be chance."""
    if not (counts.total and reference.total):
        return 0.0
    pairs = [(counts.empty, reference.empty)]
    if not only_empty:
        pairs.append((counts.lost, reference.lost))
    largest = 0.0
    for ours, theirs in pairs:
        pooled = (ours + theirs) / (counts.total + reference.total)
        stderr = math.sqrt(pooled * (1 - pooled) * (1 / counts.total + 1 / reference.total))
        excess = ours / counts.total - theirs / reference.total
        if excess > _CRITICAL_Z * stderr:
            largest = max(largest, excess)
    return largest


def _worth_of_all_answers(metrics: Collection[str], columns: Columns) -> float:
    """Return how far the score can move if every answer goes from wrong to right."""
    return max(columns.share_scale(metric) or abs(columns.typical(metric).value) for metric in metrics)


def _describe(counts: AnswerCounts) -> str:
    kinds = {"empty": counts.empty, "cut off": counts.cut_off}
    described = " and ".join(f"{count} {kind}" for kind, count in kinds.items() if count)
    return f"{described or 'none'} of {counts.total}"


def _finding(metric: str, affected: Mapping[str, AnswerCounts], name: str, reference: AnswerCounts) -> Finding:
    worst = max(affected, key=lambda row: affected[row].lost / affected[row].total)
    others = [row for row in affected if row != worst]
    limit = affected[worst].token_limit
    message = f"{metric}: lost answers may have decided the pick. {worst} had {_describe(affected[worst])}"
    message += f", and {name} {_describe(reference)}"
    if others:
        message += f". It is alike for {listed(others)}"
    if limit:
        message += f". The token limit was {limit}"
    else:
        message += ". The harness does not log its token limit"
    return finding("answers-lost", message)


def on_ranking(
    verdict: Verdict, metrics: Collection[str], columns: Columns, rows: Mapping[str, Row]
) -> Iterator[Finding]:
    """Yield a finding if a rival, or the base, is behind the best by no more than its extra lost answers are worth."""
    if not verdict.best:
        return
    reference = _counts_of(rows[verdict.best], metrics)
    leads = dict(verdict.leads)
    if verdict.base and verdict.beats_base:
        leads[verdict.base] = verdict.gains[verdict.best]
    affected = {}
    for name, lead in leads.items():
        counts = _counts_of(rows[name], metrics)
        # A base that was never taught to stop runs into any limit, after it has given its answer.
        excess = _excess_share(counts, reference, only_empty=name == verdict.base)
        if not excess:
            continue
        worth = _worth_of_all_answers(metrics, columns)
        if not verdict.lower_is_better and counts.lost < counts.total:
            # Its lost answers would have been right as often as its others were, or as the best's, and no more.
            best_score = verdict.rows[verdict.best].adjusted
            on_the_others = (best_score - lead.lead) / (1 - counts.lost / counts.total)
            worth = min(worth, max(abs(best_score), abs(on_the_others)))
        if excess * worth >= verdict.sign * lead.lead:
            affected[name] = counts
    if affected:
        yield _finding(verdict.metric, affected, verdict.best, reference)


def on_guards(
    decision: Decision, base_of: Mapping[str, str | None], columns: Columns, rows: Mapping[str, Row]
) -> Iterator[Finding]:
    """Yield a finding if a checkpoint that would have been the pick may have failed a guard by its lost answers."""
    verdict = decision.verdict
    for result in decision.excluded:
        base = base_of[result.name]
        if result.drop is None or result.margin is None or base is None or result.name not in verdict.rows:
            continue
        if (
            verdict.best
            and verdict.sign * (verdict.rows[result.name].adjusted - verdict.rows[verdict.best].adjusted) <= 0
        ):
            continue
        counts = _counts_of(rows[result.name], [result.metric])
        reference = _counts_of(rows[base], [result.metric])
        excess = _excess_share(counts, reference)
        if excess and excess * _worth_of_all_answers([result.metric], columns) >= result.drop - result.margin:
            yield _finding(result.metric, {result.name: counts}, base, reference)
            return
