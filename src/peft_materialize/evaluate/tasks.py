"""A sweep's tasks, and what the results folder already has of them."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from peft_materialize.common.findings import Finding, Policy, finding
from peft_materialize.common.findings.catalogue.scores import OF_ROWS
from peft_materialize.common.units import counted

from .attempts.evaluators.evaluation import Evaluation
from .attempts.job import Assignment, Request
from .attempts.reuse import TodaysTasks, close_killed_attempts, record_reuse, reusing, with_whole_scores
from .decide.goals import split_guard
from .harnesses.command_lines import installed_versions
from .inputs.function_inputs import function_task
from .inputs.snapshots import SnapshotStore, key_of
from .inputs.task import Task, command_task, has_same_command
from .results.attempts import Attempt, History, last_attempts
from .results.folders import RowFolders
from .results.migrations import migrate, with_todays_task
from .results.names import listed
from .results.rows import Row, StoredSweeps
from .runs.checkpoints import local_folders
from .scheduling.claims import Claims
from .settings import Sweep


def _task_of(sweep: Sweep, evaluation: Evaluation, earlier: Sequence[Attempt]) -> Task:
    """Describe an evaluation. It keeps the --depends and the --ignore-changes that the folder's attempts had."""
    task = function_task(evaluation.function) if evaluation.function else command_task(evaluation.command)
    own = [attempt for attempt in earlier if attempt.evaluation == evaluation.name]
    own.sort(key=lambda attempt: attempt.recorded)
    alike = [attempt for attempt in own if sweep.keep_scores or has_same_command(attempt.task, task)]

    def keys(paths: Sequence[str]) -> set[str]:
        return {key_of(path, task.directory) for path in paths}

    depends = keys(alike[-1].task.depends if alike else ()) - keys(sweep.ignore_changes) | keys(sweep.depends)
    ignored = keys(own[-1].task.ignored if own else ()) - keys(sweep.depends) | keys(sweep.ignore_changes)
    runs = local_folders(sweep.checkpoints)
    models = [text for text in (sweep.recipe.base, *sweep.recipe.adapter) if text and Path(text).exists()]
    return replace(
        task,
        vllm_args=sweep.vllm_args,
        depends=tuple(sorted(depends)),
        ignored=tuple(sorted(ignored)),
        models=tuple(map(os.path.realpath, models)),
        runs=tuple(sorted(map(os.path.realpath, runs))),
    )


class SweepTasks:
    """Answers what is done already. With `claims` it first migrates the folder, and without it writes nothing."""

    def __init__(self, sweep: Sweep, sweep_id: str, claims: Claims | None) -> None:
        self._sweep = sweep
        self._sweep_id = sweep_id
        self._claims = claims
        self._evaluations = {evaluation.name: evaluation for evaluation in sweep.to_run}
        self._refused: frozenset[str] = frozenset()
        self.history = History(sweep.results)
        if claims:
            self.snapshots = SnapshotStore(sweep.results)
            with claims.in_turn(".migration"):
                migrate(self.history, self.snapshots)
            attempts = [attempt for row in self.history.by_row().values() for attempt in row]
        else:
            stored = StoredSweeps(sweep.results)
            self.snapshots, attempts = stored.snapshots, stored.attempts
        tasks = {name: _task_of(sweep, evaluation, attempts) for name, evaluation in self._evaluations.items()}
        self.today = TodaysTasks(tasks, sweep.results, self.snapshots, self._by_row)

        imported = with_todays_task(self.history, attempts, self.today.states, self.snapshots)
        adopted = {attempt.id: attempt for attempt in imported}
        self._in_memory: dict[str, list[Attempt]] = {}
        for attempt in attempts if not claims else ():
            self._in_memory.setdefault(attempt.row, []).append(adopted.get(attempt.id, attempt))
        for attempt in adopted.values() if claims else ():
            self.snapshots.save(attempt.after)
            self.history.add(attempt)

    def _by_row(self) -> Mapping[str, Sequence[Attempt]]:
        return self.history.by_row() if self._claims else self._in_memory

    def of_row(self, row: str) -> Sequence[Attempt]:
        """Return a row's attempts, the oldest first."""
        return self.history.of_row(row) if self._claims else self._in_memory.get(row, [])

    def note_refused(self, rows: Sequence[Row]) -> None:
        """Take note of the scores that fail beside those of other rows, such as a cache's, so that they run again."""
        lenient = Policy(accept=self._sweep.recipe.policy.accept)
        self._refused = frozenset(
            evaluated.attempt.folder_id
            for row in rows
            for evaluated in row.current
            if evaluated.attempt
            and any(
                lenient.refuses(found) and found.code in (*OF_ROWS, "other-questions")
                for found in evaluated.outcome.findings
            )
        )

    def assignment(self, request: Request) -> Assignment:
        """Call it once the row is claimed, since another sweep may have evaluated it meanwhile."""
        attempts = self.of_row(request.row)
        reusable, why_none = self.today.reusable(attempts, request.evaluation)
        if self._sweep.redo:
            own = {attempt.folder_id for attempt in attempts if attempt.ran and attempt.sweep == self._sweep_id}
            reusable = tuple(attempt for attempt in reusable if attempt.folder_id in own)
            why_none = "--redo was given" if attempts else why_none
        state = self.today.states[request.evaluation]
        if self._claims:
            self.snapshots.save(state.snapshot)
        guards = tuple(split_guard(guard).name for guard in self._sweep.guard)
        evaluation = self._evaluations[request.evaluation]
        return Assignment(request, evaluation, state.task, state.snapshot, reusable, why_none, self._refused, guards)

    def _stale(self, row: str, evaluation: str | None) -> tuple[Attempt, str] | None:
        """Return a row's newest scores with the reason, unless it has some of today's task."""
        attempts = self.of_row(row)
        reusable, reason = self.today.reusable(attempts, evaluation)
        folders = RowFolders(self.history, row)
        for attempt in [] if reusable else with_whole_scores(attempts, evaluation):
            if folders.find(attempt, last_attempts(attempts)[evaluation]):
                return attempt, reason
        return None

    def keep_scores(self) -> Iterator[str]:
        """Record that each row's scores hold for today's task, also for rows that this sweep does not take."""
        assert self._claims
        found = (self._stale(row, name) for row in self._by_row() for name in self._evaluations)
        reasons: Counter[str] = Counter()
        for attempt, reason in sorted(filter(None, found), key=lambda pair: pair[0].recorded):
            if self._claims.take(attempt.row):
                close_killed_attempts(self.history, attempt.row, self._sweep.recipe.policy, {})
                state = self.today.states[attempt.evaluation]
                self.snapshots.save(state.snapshot)
                kept = replace(reusing(attempt, state.task, state.snapshot, attempt.sweep), builds_on=())
                used = {key: state.digest_of_file(key) or digest for key, digest in (kept.files_used or {}).items()}
                record_reuse(self.history, replace(kept, files_used=used or kept.files_used), self._sweep.recipe.policy)
                self._claims.release(attempt.row)
                reasons[reason] += 1
        for reason, count in reasons.items():
            yield f"--keep-scores keeps {counted(count, 'row')}, though {reason}"

    def changes(self, rows: Sequence[str]) -> Iterator[str]:
        """Say what has changed about the tasks since these rows were scored."""
        found = (self._stale(row, name) for row in rows for name in self._evaluations)
        for reason, count in Counter(reason for _, reason in filter(None, found)).items():
            yield f"{reason}, which redoes {counted(count, 'row')}. If it changes no score, pass --keep-scores"

    def likely_done(self, rows: Sequence[str]) -> set[str]:
        """Return the rows that are done unless their merge has changed, which is costly to tell."""

        def is_done(row: str, evaluation: str | None) -> bool:
            reusable, _ = self.today.reusable(self.of_row(row), evaluation)
            return bool(reusable) and reusable[0].outcome.is_evaluated

        return {row for row in rows if not self._sweep.redo and all(is_done(row, name) for name in self._evaluations)}

    def findings(self, rows: Sequence[Row]) -> Iterator[Finding]:
        """Name the paths that are not tracked, and a harness that was upgraded since these stored rows were scored."""
        for name, evaluation in self._evaluations.items():
            if paths := self.today.readers[name].untracked_paths():
                message = f"the command names {listed(paths)}, whose changes will not be noticed"
                hint = "if scores depend on files there, name those with --depends"
                yield finding("path-untracked", f"{message}: {hint}", hint)
            scored = [
                (row.name, evaluated.scores.harnesses)
                for row in rows
                for evaluated in row.current
                if (evaluated.outcome.evaluation or None) == name and not self._sweep.redo
            ]
            for harness, version in installed_versions(evaluation.command).items():
                older = {
                    row: versions[harness] for row, versions in scored if versions.get(harness, version) != version
                }
                if older:
                    ran = listed(sorted(set(older.values())))
                    yield finding("harness-changed", f"{harness} is now {version}, and {listed(list(older))} ran {ran}")
