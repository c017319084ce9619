"""A sweep's checkpoints as swaps into running servers: its own for --serve, or the one of --url."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from peft_materialize.common.errors import Cancelled, EnvironmentFailure, MaterializeError, os_errors
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.options.declaration import flag_of
from peft_materialize.common.options.places import Place
from peft_materialize.common.progress import cancellable
from peft_materialize.evaluate.results.scores import AnswerCounts
from peft_materialize.evaluate.runs.secured import original_of
from peft_materialize.merge.planning.adapter_merge import AdapterMerge
from peft_materialize.merge.planning.operation import Operation
from peft_materialize.serve.client import Client, Status
from peft_materialize.serve.confinement import request_for
from peft_materialize.serve.merges import base_digest, options_in_key, spec_of
from peft_materialize.serve.protocol import Served
from peft_materialize.serve.refusals import Forbidden, Unreachable
from peft_materialize.serve.vllm.audit import ServingFacts
from peft_materialize.serve.vllm.launcher.dry_run import check_before_start
from peft_materialize.serve.vllm.launcher.installation import check_vllm
from peft_materialize.serve.vllm.launcher.server import Launch, Server

from .provider import CacheProvider, Prepared, RowProgress

Slot = Mapping[str, str]
_FAILED_STARTS = 2  # with no success before them, the fault is not the checkpoints'


class _Swapping(CacheProvider):
    """Nothing is left in the cache. What an interrupted sweep over folders left there is freed as usual."""

    def __init__(self, facts: ServingFacts) -> None:
        from peft_materialize.serve.verification import RecordCheck  # it imports torch

        super().__init__()
        self._facts, self._record_check = facts, RecordCheck()
        self._checked: dict[str, list[Finding]] = {}  # what the record showed, by the merge's served name

    @contextmanager
    def prepare(self, operation: Operation) -> Iterator[Prepared]:
        yield Prepared(check_before_start(operation, self._facts).manifest, partial(self._in_use, operation))

    def will_own(self, key: str) -> bool:
        return False

    def _in_use(self, operation: Operation, slot: Slot) -> AbstractContextManager[Mapping[str, str]]:
        """Make a server hold this merge, by a swap or else by starting one, and give the placeholders' values."""
        raise NotImplementedError

    @contextmanager
    def _confirmed(self, client: Client, before: Status, operation: Operation) -> Iterator[Mapping[str, str]]:
        """The placeholders' values. Scores count only if the server held this one model from start to end."""
        served = before.served
        if served.name not in self._checked and isinstance(operation, AdapterMerge):
            self._checked[served.name] = self._record_check.findings(client, operation, bool(served.quantization))
        _pass_gate([*served.findings, *self._checked.get(served.name, ())], operation)
        yield {"url": client.url, "model": served.name, "tokenizer": served.name}
        after = _status_after(client, before)
        findings = _findings_of_use(before, after, operation.labels[-1])
        if before.traffic and after.traffic:
            traffic = after.traffic.since(before.traffic)
            findings += traffic.findings()
            counts = AnswerCounts(traffic.answers, traffic.empty, traffic.cut_off, traffic.token_limit)
            _report_of(operation).answers = counts if counts.total else None
        _pass_gate(findings, operation)


class UrlProvider(_Swapping):
    """Each model is a swap into the server of --url."""

    def __init__(self, url: str) -> None:
        super().__init__(ServingFacts(needs_tokenizer=False))  # the server knows its own, and reports the findings
        self._client = Client(url)

    def _in_use(self, operation: Operation, slot: Slot) -> AbstractContextManager[Mapping[str, str]]:
        try:
            status = _swap(self._client, operation)
        except Forbidden:  # --watch reads a copy below the results, where the server need not be allowed
            status = _swap(self._client, operation, named=original_of)
        return self._confirmed(self._client, status, operation)


@dataclass(frozen=True)
class ServerPlan:
    """What --serve needs on whichever machine runs the servers."""

    vllm_args: tuple[str, ...]
    readable: tuple[Place, ...]  # the folders that hold the checkpoints
    results: Path

    def log(self, number: int) -> Path:
        """Return the file for the output of this server."""
        return self.results / (f"vllm-{number}.log" if number > 1 else "vllm.log")


@dataclass
class _PooledServer:
    """One of the sweep's servers. It is started when a checkpoint first needs it."""

    number: int
    slot: Slot
    server: Server | None = None
    busy: bool = True


class ServerProvider(_Swapping):
    """Each model is a swap into one of the sweep's own servers, of which each job has one."""

    def __init__(self, plan: ServerPlan, first_number: int = 1) -> None:
        super().__init__(Launch(plan.vllm_args).facts)
        self._plan, self._first_number = plan, first_number
        self._pool: list[_PooledServer] = []
        self._lock = threading.Lock()
        self._failed_starts: list[MaterializeError] | None = []  # None once a start has succeeded

    def _take_free(self, slot: Slot) -> _PooledServer:
        with self._lock:
            if pooled := next((pooled for pooled in self._pool if pooled.slot == slot and not pooled.busy), None):
                pooled.busy = True
                return pooled
            self._pool.append(_PooledServer(self._first_number + len(self._pool), slot))
            return self._pool[-1]

    @contextmanager
    def _in_use(self, operation: Operation, slot: Slot) -> Iterator[Mapping[str, str]]:
        pooled = self._take_free(slot)
        try:
            status = self._swap_in(pooled, operation)
            if not status:
                began = time.monotonic()
                status = self._start(pooled, operation)
                _report_of(operation).server_start = time.monotonic() - began
            assert pooled.server
            with self._confirmed(pooled.server.client, status, operation) as values:
                yield values
        finally:
            pooled.busy = False

    def _swap_in(self, pooled: _PooledServer, operation: Operation) -> Status | None:
        """None if it takes a new server. The merge has passed its checks, so a refusal is the running server's own."""
        if pooled.server is None:
            return None
        try:
            return _swap(pooled.server.client, operation)
        except MaterializeError as error:
            if isinstance(error, Cancelled) or not all(path.exists() for path in operation.paths):
                raise
            cause = "it has died" if isinstance(error, Unreachable) else error.message
        operation.progress.on_note(f"restarting vLLM: {cause}")
        return None

    def _start(self, pooled: _PooledServer, operation: Operation) -> Status:
        if self._failed_starts and len(self._failed_starts) >= _FAILED_STARTS:
            raise self._failed_starts[-1]
        check_vllm()
        _stop(pooled)
        # A checkpoint's files may be links to anywhere, and a first stage lies outside the runs.
        folders = {*self._plan.readable, *(path.parent for path in operation.paths)}
        allowed = sorted((one for one in folders if not isinstance(one, Path) or one.is_dir()), key=str)
        launch = Launch(self._plan.vllm_args, allow_adapters=allowed, env=pooled.slot)
        log = self._plan.log(pooled.number)
        operation.progress.on_note(f"starting vLLM; its output is in {log}")
        with os_errors(log), log.open("ab") as output:
            pooled.server = Server(operation, launch, output)
        try:
            pooled.server.wait_until_ready(f"in {log}", operation.progress)
            status = pooled.server.client.status()
        except MaterializeError as error:
            _stop(pooled)
            if self._failed_starts is not None:
                self._failed_starts.append(error)
            raise
        self._failed_starts = None
        return _holding(status, operation)

    def close(self) -> None:
        for pooled in self._pool:
            _stop(pooled)
        super().close()


def _report_of(operation: Operation) -> RowProgress:
    assert isinstance(operation.progress, RowProgress)
    return operation.progress


def _stop(pooled: _PooledServer) -> None:
    if pooled.server:
        pooled.server.stop()
        pooled.server = None


def _swap(client: Client, operation: Operation, named: Callable[[str], str] = str) -> Status:
    """Either call may wait long for other clients' requests, and Ctrl-C must not."""
    if (status := cancellable(client.status, operation.progress)).served.key == operation.key:
        return status
    request = request_for(spec_of(operation)["options"], named)
    return _holding(cancellable(partial(client.swap, request), operation.progress), operation)


def _holding(status: Status, operation: Operation) -> Status:
    if status.served.key != operation.key:
        raise MaterializeError(
            f"the server made another model of {operation.labels[-1]} than the sweep expects: "
            f"{_difference(status.served, operation)}",
            "give sweep and serve the same --base and merge flags",
        )
    return status


def _difference(served: Served, operation: Operation) -> str:
    contents = operation.contents
    ours, theirs = options_in_key(operation.recipe.recorded_options(), contents), served.options
    causes = [
        f"its {flag_of(name)} is {theirs.get(name) or 'not set'}, and the sweep's is {ours.get(name) or 'not set'}"
        for name in ours | theirs
        if (ours.get(name) or None) != (theirs.get(name) or None)
    ]
    causes += [f"its base is {served.base}"] if served.base_digest != base_digest(contents) else []
    return "; ".join(causes) or "it reads other files under that path, or runs another release"


def _pass_gate(findings: list[Finding], operation: Operation) -> None:
    """What is reported or refused here goes into the row."""
    operation.progress.report(operation.recipe.policy.enforce(findings))


def _status_after(client: Client, before: Status) -> Status:
    try:
        after = client.status()
    except MaterializeError as error:
        raise EnvironmentFailure(
            f"the server stopped answering during the evaluation, so its scores are not kept: {error.message}",
            "see the server's log, and run the sweep again",
        ) from error
    if (after.turn, after.served.key) != (before.turn, before.served.key):
        raise EnvironmentFailure(
            "the server was swapped or restarted during the evaluation, so its scores are not kept",
            "let nothing else swap it, and run the sweep again",
        )
    return after


def _findings_of_use(before: Status, after: Status, label: str) -> list[Finding]:
    """A harness may rightly answer from its cache, if an earlier evaluation filled that under this merge's name."""
    if after.answered is None or after.answered != before.answered or after.answered_by_name:
        return []
    return [
        finding(
            "no-requests", f"the command sent the server no request about {label}, so its scores come from elsewhere"
        )
    ]
