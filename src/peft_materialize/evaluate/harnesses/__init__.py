"""From the files that an evaluation wrote to plain scores and samples. One module for each harness.

To read another harness, add a module to `_HARNESSES` with `FILES`: pairs of a regex for the end of a file's path, and a
function `read(collector, path)`. Harnesses may share a pattern, so a reader skips content that is not its own.

    collector.task_ran(task, path)                    once for each task
    collector.score("gsm8k/acc", 0.5, stderr, n)      for each score that the harness states
    collector.table(task).add(id, {"gsm8k/acc": 1}, (prompt, answer, expected))    for each sample

A score gets the samples that have its very name. A reader raises `MaterializeError` for a file that is damaged. When it
learns to find more in a file, raise `_READERS_REVISION` in results/store.py, so that stored rows are read again.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import IO, Any

from peft_materialize.common.errors import MaterializeError, library_errors, os_errors
from peft_materialize.evaluate.results.scores import Scores

from . import evalscope, inspect_ai, lighteval, lm_eval, own, verifiers
from .collector import Collector

_HARNESSES: tuple[Any, ...] = (lm_eval, lighteval, inspect_ai, evalscope, verifiers, own)


def _readers() -> list[tuple[re.Pattern[str], Callable[[Collector, Path], None]]]:
    return [(_at_end_of_path(pattern), read) for harness in _HARNESSES for pattern, read in harness.FILES]


@cache
def _at_end_of_path(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(^|/)({pattern})$")


def is_score_file(name: str) -> bool:
    """Whether a reader takes the file with this path."""
    return any(pattern.search(name) for pattern, _ in _readers())


def read_files(folder: Path, names: Sequence[str], answers: IO[str]) -> Scores:
    """Read the named score files of a folder, and write each sample's texts to `answers`.

    Harnesses put the time in their files' names, so of two runs of a task the later is read last, and counts.
    """
    collector = Collector(folder, names, answers)
    for pattern, read in _readers():
        for path in sorted((folder / name for name in names if pattern.search(name)), key=lambda path: path.name):
            try:
                with library_errors(f"{path} is not as its harness writes it", "sweep again"), os_errors(path):
                    read(collector, path)
            except MaterializeError as error:
                collector.report("scores-unreadable", error.message)
    return collector.scores()
