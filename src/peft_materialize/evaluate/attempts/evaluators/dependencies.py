"""What each evaluation of a sweep depends on, with what its results folder remembers of that."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from peft_materialize.common.files.digests import digest_of
from peft_materialize.evaluate.results.memory import Memory

from .evaluation import Evaluation
from .function_inputs import function_inputs
from .inputs import InputReader


class Dependencies:
    def __init__(
        self,
        evaluations: Sequence[Evaluation],
        depends: Sequence[str],
        ours: list[Path],
        runs: Sequence[Path],
        memory: Memory,
    ) -> None:
        """`ours` are the results, the base and the checkpoints, which are no inputs."""
        self.evaluations: list[Evaluation] = []  # with their inputs
        self._readers: dict[str, InputReader] = {}
        self._depends: dict[str, list[str]] = {}
        for one in evaluations:
            key = digest_of(one.command)
            self._depends[key] = sorted({*memory.depends.get(key, ()), *depends})
            self._readers[key] = InputReader(ours, runs, dict(memory.existed.get(key, {})), memory)
            inputs = self._readers[key].read(() if one.function else one.command, self._depends[key])
            inputs |= function_inputs(one.function) if one.function else {}
            self.evaluations.append(dataclasses.replace(one, inputs=inputs, written=frozenset(memory.written)))

    def note_start(self, memory: Memory) -> None:
        memory.depends |= {key: paths for key, paths in self._depends.items() if paths}
        memory.existed |= {key: reader.existed for key, reader in self._readers.items()}

    def note_end(self, memory: Memory) -> None:
        """A command that has never succeeded may yet be given the files that it lacked."""
        for key, reader in self._readers.items():
            reader.note_new_files(memory)
            memory.existed[key] = reader.existed
        written = set(memory.written)
        for one in self.evaluations:
            if one.function:  # such as a list that it appends to
                now = function_inputs(one.function)
                written |= {name for name, digest in now.items() if one.inputs.get(name) != digest}
            latest = memory.latest.get(one.name or "")
            if not latest or latest.command != list(one.command):
                memory.existed.pop(digest_of(one.command), None)
        memory.written = sorted(written)
