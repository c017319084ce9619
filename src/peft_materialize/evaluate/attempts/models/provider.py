"""How a checkpoint becomes something that a command can evaluate."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Protocol

from peft_materialize.common.files.publish import MANIFEST
from peft_materialize.common.findings import Finding
from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.results.scores import AnswerCounts
from peft_materialize.merge.cache.entries import entry_path, remove_entry
from peft_materialize.merge.outputs.cache_entry import leased_entry
from peft_materialize.merge.pipeline import execute
from peft_materialize.merge.planning.operation import Operation


class RowProgress(Progress):
    """Keeps what is found about one row's model. All else goes to the sweep's own progress."""

    def __init__(self, parent: Progress) -> None:
        super().__init__()
        self._parent = parent
        self.cancelled = parent.cancelled
        self.findings: list[Finding] = []
        self.server_start = 0.0  # the seconds that it waited for a server to start
        self.answers: AnswerCounts | None = None  # as the server counted them

    def on_stage(self, name: str, total_bytes: int) -> None:
        self._parent.on_stage(name, total_bytes)

    def on_bytes(self, count: int) -> None:
        self._parent.on_bytes(count)

    def on_note(self, message: str) -> None:
        self._parent.on_note(message)

    def on_warning(self, message: str) -> None:
        self._parent.on_warning(message)

    def on_finding(self, finding: Finding) -> None:
        self.findings.append(finding)


@dataclass(frozen=True)
class Prepared:
    """A model that has passed its checks."""

    manifest: dict[str, Any]
    # Entered around the command, with the environment of its slot. It gives the placeholders' values, such as
    # `model`. An error on entering or on leaving fails the evaluation.
    in_use: Callable[[Mapping[str, str]], AbstractContextManager[Mapping[str, str]]]


class Provider(Protocol):
    """One serves all the evaluations of a machine. What it must free is noted in the record, to outlast a crash."""

    def prepare(self, operation: Operation) -> AbstractContextManager[Prepared]:
        """Entered while the checkpoint before is being evaluated, and left once the outcome is on disk."""

    def will_own(self, key: str) -> bool:
        """Whether preparing this key leaves something that the sweep must free."""

    def adopt(self, key: str) -> None:
        """An interrupted sweep left it."""

    def free(self, key: str) -> bool:
        """Whether nothing is left of it."""

    def close(self) -> None: ...


class CacheProvider:
    """Each model is an entry of the cache. Only those that the sweep built are removed afterwards."""

    def __init__(self) -> None:
        self._owned: set[str] = set()

    @contextmanager
    def prepare(self, operation: Operation) -> Iterator[Prepared]:
        with leased_entry(operation, loaded_next=True) as entry:
            if not (result := execute(operation, entry)).cached:
                self._owned.add(result.manifest["key"])

            def in_use(slot: Mapping[str, str]) -> AbstractContextManager[Mapping[str, str]]:
                # The evaluation before may have edited this folder, or a shard that it shares with its own.
                if entry.find_existing(operation) is None:
                    execute(operation, entry)
                return nullcontext({"model": str(result.path)})

            yield Prepared(result.manifest, in_use)

    def will_own(self, key: str) -> bool:
        return key in self._owned or not _is_cached(key)

    def adopt(self, key: str) -> None:
        self._owned.add(key)

    def free(self, key: str) -> bool:
        if key in self._owned and remove_entry(key):
            self._owned.discard(key)
        return not _is_cached(key)

    def close(self) -> None:
        """Stop its servers, and free what it has built."""
        for key in self._owned:  # shared by two checkpoints, or left by an earlier run
            with suppress(OSError):
                remove_entry(key)


def _is_cached(key: str) -> bool:
    return (entry_path(key) / MANIFEST).exists()
