"""What the jobs of one sweep share on one machine."""

import dataclasses
from contextlib import closing

from peft_materialize.evaluate.harnesses.warm.pool import WarmHarnesses
from peft_materialize.evaluate.inputs.reader import InputReader
from peft_materialize.evaluate.inputs.snapshots import Snapshot, SnapshotStore
from peft_materialize.evaluate.results.attempts import History

from .job import Assignment
from .models.base_copy import BaseCopy
from .models.provider import Provider


@dataclasses.dataclass
class Machine:
    """The stores, the models and the warm harnesses that outlast a job."""

    sweep: str  # its id
    history: History
    snapshots: SnapshotStore
    provider: Provider
    harnesses: WarmHarnesses
    readers: dict[str | None, InputReader] = dataclasses.field(default_factory=dict)
    base_copy: BaseCopy = dataclasses.field(default_factory=BaseCopy)

    def reader(self, assignment: Assignment) -> InputReader:
        """Return the reader of the evaluation's inputs, which hashes only the files that were touched."""
        name = assignment.evaluation.name
        if name not in self.readers:
            self.readers[name] = InputReader(assignment.task, self.history.results)
        return self.readers[name]

    def read_inputs(self, assignment: Assignment) -> Snapshot:
        """Take a snapshot of the evaluation's inputs, and store it."""
        snapshot = self.snapshots.add(self.reader(assignment).read())
        self.snapshots.save(snapshot)
        return snapshot

    def close(self) -> None:
        """End the warm harnesses and the servers, and free what is left in the cache."""
        with closing(self.base_copy), closing(self.provider):
            self.harnesses.close()
