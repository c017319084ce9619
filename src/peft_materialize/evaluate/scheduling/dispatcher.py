"""The one loop of every sweep: ask for the next requests, hand them out as jobs, and collect their endings."""

import queue
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.attempts.job import Ending, Job, Request, RowModel

from .plain import RequestKey
from .row_models import RowSource

Endings = Mapping[RequestKey, tuple[Request, Ending]]  # the latest of this sweep
NextRequests = Callable[[Sequence[str], Endings], list[Request]]
_SAME_FAILURES = 3
_POLL_SECONDS = 0.05


class Dispatcher:
    """`report` may be called from any thread. All else happens in the thread that iterates over `jobs`."""

    def __init__(
        self,
        source: RowSource,
        next_requests: NextRequests,
        find_disturbed: Callable[[Endings], Mapping[RequestKey, str]],
        progress: Progress,
    ) -> None:
        """`find_disturbed` names the requests during which an input changed, and that should run once more."""
        self._source = source
        self._next_requests = next_requests
        self._find_disturbed = find_disturbed
        self._progress = progress
        self._reports: queue.Queue[tuple[Job, list[Ending]]] = queue.Queue()
        self._rows: dict[str, RowModel] = {}
        self._saved_again: list[RowModel] = []  # each waits until its earlier version is done
        self._queued: deque[Job] = deque()
        self._running: set[str] = set()
        self._started: set[str] = set()
        self._latest_row: str | None = None
        self._repeated: set[RequestKey] = set()
        self._has_news = False
        # By evaluation: its endings, for as long as each has been the same failure. After that, None.
        self._same_failures: dict[str | None, list[Ending] | None] = {}
        self.endings: dict[RequestKey, tuple[Request, Ending]] = {}
        self.is_stopped = False  # by a failure that the first rows had in common

    @property
    def rows_left(self) -> set[str]:
        """The rows that are running, or that are queued to."""
        return {job.row.name for job in list(self._queued)} | set(self._running)

    def report(self, job: Job, endings: list[Ending]) -> None:
        """Hand in how a job's requests have ended."""
        self._reports.put((job, endings))

    def collect(self, wait_seconds: float = 0.0) -> None:
        """Take in the endings that have been reported."""
        with suppress(queue.Empty):
            while True:
                job, endings = self._reports.get(timeout=wait_seconds)
                wait_seconds = 0.0
                for request, ending in zip(job.requests, endings, strict=True):
                    self.endings[request.row, request.evaluation] = request, ending
                    self._note_failure(request.evaluation, ending)
                if all(ending.outcome.status != "interrupted" for ending in endings):
                    self._rows[job.row.name] = self._source.release(job.row)
                self._running.discard(job.row.name)
                self._has_news = True

    def _note_failure(self, evaluation: str | None, ending: Ending) -> None:
        alike = self._same_failures.setdefault(evaluation, [])
        if alike is not None and ending.failure and (not alike or ending.failure == alike[0].failure):
            alike.append(ending)
        else:
            self._same_failures[evaluation] = None

    def _admit(self, rows: list[RowModel]) -> None:
        waiting, self._saved_again = [*self._saved_again, *rows], []
        busy = self.rows_left
        for row in waiting:
            if row.name in busy:
                self._saved_again.append(row)
                continue
            busy.add(row.name)
            self._rows[row.name] = row
            self.endings = {key: pair for key, pair in self.endings.items() if key[0] != row.name}
            self._has_news = True

    def _fill_queue(self) -> None:
        self._has_news = False
        by_row = defaultdict(list)
        for request in self._next_requests(list(self._rows), self.endings):
            if request.row not in self._running:
                by_row[request.row].append(request)
        # A server still holds the latest row's model, which spares a swap.
        for name in sorted(by_row, key=lambda name: name != self._latest_row):
            self._queued.append(Job(self._rows[name], tuple(by_row[name])))

    def _repeat_disturbed(self) -> None:
        for key, reason in self._find_disturbed(self.endings).items():
            if key in self._repeated:
                continue
            self._repeated.add(key)
            _, ending = self.endings.pop(key)
            advice = "If no score depends on that, pass it to --ignore-changes"
            self._progress.on_note(f"{ending.outcome.label}: evaluating it again, since {reason}. {advice}")
            self._has_news = True

    def jobs(self) -> Iterator[Job | None]:
        """Yield each job when it is due, and None while there is none to give."""
        has_more_rows = True
        may_be_disturbed = False
        while True:
            self._progress.advance()
            self.collect()
            failures = max(filter(None, self._same_failures.values()), key=len, default=[])
            if len(failures) >= _SAME_FAILURES and (self._queued or self._source.may_grow):
                self.is_stopped = True
                return
            if not self._queued:
                rows = self._source.take() if has_more_rows else None
                has_more_rows = rows is not None
                self._admit(rows or [])
                if self._has_news:
                    may_be_disturbed = True
                    self._fill_queue()
            if may_be_disturbed and not self._queued and not self._running:
                may_be_disturbed = False
                self._repeat_disturbed()
                continue
            # While the first rows may turn out to fail alike, no further one is started.
            is_held = failures and self._running and len(self._started) >= _SAME_FAILURES
            if self._queued and not is_held:
                job = self._queued.popleft()
                self._latest_row = job.row.name
                self._running.add(job.row.name)
                self._started.add(job.row.name)
                yield job
            elif self._running or has_more_rows or self._saved_again:
                yield None
                self.collect(_POLL_SECONDS if self._running else 0.0)
            else:
                return
