"""A sweep's checkpoints as swaps into running servers: its own for --serve, or the one of --url."""

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...errors import Cancelled, EnvironmentFailure, MaterializeError, os_errors
from ...operations.operation import Operation
from ...progress import Progress
from ...serving.client import Client, Status
from ...serving.confinement import request_for
from ...serving.merges import order_for
from ...serving.refusals import Forbidden, Unreachable
from ...vllm.launcher.installation import check_vllm
from ...vllm.launcher.server import Launch, Server
from ...vllm.target import rehearse
from .provider import CacheProvider, Prepared

Slot = Mapping[str, str]
_FAILED_STARTS = 2  # with no success before them, the fault is not the checkpoints'


class _Swapping(CacheProvider):
    """Nothing is left in the cache. What an interrupted sweep over folders left there is freed as usual."""

    @contextmanager
    def prepare(self, operation: Operation) -> Iterator[Prepared]:
        yield Prepared(rehearse(operation).manifest, partial(self._in_use, operation))

    def will_own(self, key: str) -> bool:
        return False

    def _in_use(self, operation: Operation, slot: Slot) -> AbstractContextManager[Mapping[str, str]]:
        raise NotImplementedError


class UrlProvider(_Swapping):
    def __init__(self, url: str) -> None:
        super().__init__()
        self._client = Client(url)

    def _in_use(self, operation: Operation, slot: Slot) -> AbstractContextManager[Mapping[str, str]]:
        try:
            status = _swap(self._client, operation)
        except Forbidden:  # --watch reads a copy below the results, where the server need not be allowed
            status = _swap(self._client, operation, named=_original)
        return _confirmed(self._client, status, operation)


@dataclass(frozen=True)
class ServerPlan:
    """What --serve needs on whichever machine runs the servers."""

    vllm_args: tuple[str, ...]
    readable: tuple[Path, ...]  # the folders that hold the checkpoints
    results: Path

    def log(self, number: int) -> Path:
        return self.results / (f"vllm-{number}.log" if number > 1 else "vllm.log")


@dataclass
class _Seat:
    """The place of one server, which is empty until a checkpoint needs it."""

    number: int
    slot: Slot
    server: Server | None = None
    busy: bool = True


class ServerProvider(_Swapping):
    def __init__(self, plan: ServerPlan, first_number: int = 1) -> None:
        super().__init__()
        self._plan, self._first_number = plan, first_number
        self._seats: list[_Seat] = []
        self._lock = threading.Lock()
        self._failed_starts: list[MaterializeError] | None = []  # None once a start has succeeded

    def _take_seat(self, slot: Slot) -> _Seat:
        with self._lock:
            if seat := next((seat for seat in self._seats if seat.slot == slot and not seat.busy), None):
                seat.busy = True
                return seat
            self._seats.append(_Seat(self._first_number + len(self._seats), slot))
            return self._seats[-1]

    @contextmanager
    def _in_use(self, operation: Operation, slot: Slot) -> Iterator[Mapping[str, str]]:
        seat = self._take_seat(slot)
        try:
            status = self._swap_in(seat, operation) or self._start(seat, operation)
            assert seat.server
            with _confirmed(seat.server.client, status, operation) as values:
                yield values
        finally:
            seat.busy = False

    def _swap_in(self, seat: _Seat, operation: Operation) -> Status | None:
        """None if it takes a new server. The merge has passed its checks, so a refusal is the running server's own."""
        if seat.server is None:
            return None
        try:
            return _swap(seat.server.client, operation)
        except MaterializeError as error:
            if isinstance(error, Cancelled) or not all(path.exists() for path in operation.paths):
                raise
            cause = "it has died" if isinstance(error, Unreachable) else error.message
        operation.progress.on_note(f"restarting vLLM: {cause}")
        return None

    def _start(self, seat: _Seat, operation: Operation) -> Status:
        if self._failed_starts and len(self._failed_starts) >= _FAILED_STARTS:
            raise self._failed_starts[-1]
        check_vllm()
        _stop(seat)
        # A checkpoint's files may be links to anywhere, and a first stage lies outside the runs.
        folders = {*self._plan.readable, *(path.parent for path in operation.paths)}
        launch = Launch(self._plan.vllm_args, allow_adapters=sorted(filter(Path.is_dir, folders)), env=seat.slot)
        log = self._plan.log(seat.number)
        operation.progress.on_note(f"starting vLLM; its output is in {log}")
        with os_errors(log), log.open("ab") as output:
            seat.server = Server(operation, launch, output)
        try:
            seat.server.wait_until_ready(f"in {log}")
            status = seat.server.client.status()
        except MaterializeError as error:
            _stop(seat)
            if self._failed_starts is not None:
                self._failed_starts.append(error)
            raise
        self._failed_starts = None
        return _holding(status, operation)

    def close(self) -> None:
        for seat in self._seats:
            _stop(seat)
        super().close()


def _stop(seat: _Seat) -> None:
    if seat.server:
        seat.server.stop()
        seat.server = None


def _swap(client: Client, operation: Operation, named: Callable[[str], str] = str) -> Status:
    request = request_for(order_for(operation)["options"], named)
    return _holding(_cancellably(partial(client.swap, request), operation.progress), operation)


def _cancellably(call: Callable[[], Status], progress: Progress) -> Status:
    """A swap may wait long for other clients' requests, and Ctrl-C must not."""
    answer: Future[Status] = Future()

    def work() -> None:
        try:
            answer.set_result(call())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    while not wait([answer], 0.1).done:
        progress.advance()
    return answer.result()


def _holding(status: Status, operation: Operation) -> Status:
    if status.served.key != operation.key:
        raise MaterializeError(
            f"the server made another model of {operation.labels[-1]} than the sweep expects; its base is "
            f"{status.served.base}",
            "give sweep and serve the same --base and merge flags",
        )
    return status


@contextmanager
def _confirmed(client: Client, before: Status, operation: Operation) -> Iterator[Mapping[str, str]]:
    """The placeholders' values. Scores count only if the server held this one model from start to end."""
    # The last name that `serve` gives is its folder of side files, in which a client finds the tokenizer.
    model = client.models()[-1]
    yield {"url": client.url, "model": model["id"], "tokenizer": model.get("root") or model["id"]}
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
    if after.answered == before.answered:
        operation.progress.on_warning(
            f"the command sent the server no request about {operation.labels[-1]}, so its scores come from elsewhere, "
            "such as a cache. Use {url} in it"
        )


def _original(text: str) -> str:
    """The checkpoint that a secured copy stands for. `secured.py` has the layout."""
    link = Path(text).parent.parent / ".origin"
    return str(link.readlink()) if link.is_symlink() else text
