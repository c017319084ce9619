"""A race in a results folder: it reads the scores that `race.py` needs, and keeps the plan and the rounds."""

from collections.abc import Callable, Mapping, Sequence

from peft_materialize.common.files.digests import digest_of
from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.attempts.job import Ending, Request
from peft_materialize.evaluate.decide.race import NoSamples
from peft_materialize.evaluate.results.attempts import History
from peft_materialize.evaluate.results.directions import read_directions
from peft_materialize.evaluate.results.durations import format_duration
from peft_materialize.evaluate.results.folders import RowFolders
from peft_materialize.evaluate.results.memory import Memory, RaceRound, Round, read_memory
from peft_materialize.evaluate.results.outcome import BASE, Outcome
from peft_materialize.evaluate.results.rows import Row
from peft_materialize.evaluate.results.scores import Scores
from peft_materialize.evaluate.results.store import attempted_items, scores_of, without
from peft_materialize.evaluate.settings import AUTO, RACE_SHARE, Sweep

from . import plain
from .plain import RequestKey
from .race import Course, Scored, base_requests, next_step
from .race_plans import Planner, measure_costs

Endings = Mapping[RequestKey, tuple[Request, Ending]]
Remember = Callable[[Callable[[Memory], object]], None]


class Racing:
    """The scheduler of --race."""

    def __init__(self, sweep: Sweep, stored: Sequence[Row], remember: Remember, progress: Progress) -> None:
        """`stored` are the rows that the folder had, whose other evaluations may hold a guard."""
        self._sweep = sweep
        self._remember = remember
        self._progress = progress
        self._history = History(sweep.results)
        self._evaluations = [evaluation.name for evaluation in sweep.to_run]
        self._of_others = {
            (row.name, evaluated.outcome.evaluation or None): Scored(evaluated.scores, is_final=True)
            for row in stored
            for evaluated in row.current
            if (evaluated.outcome.evaluation or None) not in self._evaluations and evaluated.outcome.status == "ok"
        }
        self._read: dict[RequestKey, tuple[Ending, Scored]] = {}
        self._course: tuple[list[str], Course] | None = None
        self._said: set[str] = set()
        self._rounds: list[RaceRound] = []

    def _say(self, note: str) -> None:
        if note not in self._said:
            self._said.add(note)
            self._progress.on_note(note)

    def _scored_of(self, request: Request, ending: Ending) -> Scored:
        attempt = ending.attempt
        folder = RowFolders(self._history, attempt.row).find(attempt, attempt)
        if not folder or attempt.outcome.judged(self._sweep.recipe.policy).status not in ("ok", "partial"):
            return Scored(Scores(), has_failed=True)
        attempted = None if attempt.outcome.is_evaluated else attempted_items(folder, attempt.outcome)
        # A checkpoint that was deleted answers with what it had.
        falls_short = attempted is not None and (request.items is None or bool(without(request.items, attempted)))
        return Scored(scores_of(folder, attempt.outcome), attempted, request.items is None, falls_short)

    def _scored(self, endings: Endings) -> dict[RequestKey, Scored]:
        for key, (request, ending) in endings.items():
            if key not in self._read or self._read[key][0] is not ending:
                self._read[key] = ending, self._scored_of(request, ending)
        return self._of_others | {key: self._read[key][1] for key in endings}

    def _course_of(self, endings: Endings, scored: Mapping[RequestKey, Scored]) -> Course:
        files = [endings[BASE, name][1].attempt.folder_id for name in self._evaluations]
        if not self._course or self._course[0] != files:
            sweep = self._sweep
            course = Course(self._evaluations, scored, sweep, sweep.directions, read_directions(sweep.results))
            self._course = files, course
        return self._course[1]

    def _outcomes(self, row: str, endings: Endings) -> dict[str | None, Outcome]:
        return {name: ending.outcome for (own, name), (_, ending) in endings.items() if own == row}

    def _plan(
        self, course: Course, entrants: Sequence[str], endings: Endings, scored: Mapping[RequestKey, Scored]
    ) -> tuple[list[Round], list[Request]]:
        """Return the stored plan, or make and store one. If a first round must be timed, return its requests."""
        sweep = self._sweep
        key = digest_of([entrants, len(course.order), sweep.target, sweep.guard, sweep.race])
        plan = None if sweep.redo and "planned" not in self._said else read_memory(sweep.results).race_plans.get(key)
        if plan:
            return plan, []
        jobs = sweep.jobs or 1
        share = sweep.race if isinstance(sweep.race, float) else RACE_SHARE
        planner = Planner(course, len(entrants), share, sweep.race == AUTO, jobs)
        base = self._outcomes(BASE, endings)
        plan = planner.without_probe(base)
        probe = {}
        if not plan:
            probed = [row for row in entrants if not course.has_failed(row, scored)][:1]
            if requests := course.requests(probed, course.items(planner.probe_items), scored):
                return [], requests
            probe = self._outcomes(probed[0], endings) if probed else {}
        costs = measure_costs(course, base, probe)
        plan = plan or planner.choose(costs)
        full = format_duration(planner.seconds(planner.full, costs))
        if plan == planner.full and sweep.race == AUTO:
            raced = format_duration(min(planner.seconds(other, costs) for other in planner.plans))
            self._say(f"--race auto scores every row in full: that takes about {full}, and a race at least {raced}")
        elif probe:
            self._say(
                f"race: planned for about {format_duration(planner.seconds(plan, costs))}, against {full} in full"
            )
        self._said.add("planned")
        self._remember(lambda memory: memory.race_plans.update({key: plan}))
        return plan, []

    def next_requests(self, rows: Sequence[str], endings: Endings) -> list[Request]:
        """Return the base's requests, then those that time a first round, and then the race's own."""
        scored = self._scored(endings)
        entrants = [row for row in rows if row != BASE]
        if BASE not in rows:  # no checkpoint can be read, and each one's row will say why
            return plain.next_requests(rows, self._evaluations, endings)
        if requests := base_requests(self._evaluations, scored):
            return requests
        try:
            course = self._course_of(endings, scored)
        except NoSamples as error:
            if self._sweep.race != AUTO:
                raise
            self._say(f"--race auto scores every row in full: {error.message}")
            return plain.next_requests(rows, self._evaluations, endings)
        plan, requests = self._plan(course, entrants, endings, scored)
        if requests:
            return requests
        step = next_step(course, entrants, plan, scored)
        for note in step.notes if len(plan) > 1 else ():
            self._say(note)
        if step.rounds != self._rounds and len(plan) > 1:
            self._rounds = step.rounds
            self._remember(lambda memory: setattr(memory, "race", step.rounds))
        return step.requests
