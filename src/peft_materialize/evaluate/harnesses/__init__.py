"""From the files that an evaluation wrote to plain scores and samples. One module for each harness."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

from peft_materialize.common.errors import MaterializeError, library_errors, os_errors
from peft_materialize.evaluate.results.scores import Scores

from . import evalscope, inspect_ai, lighteval, lm_eval, own, verifiers
from .collector import Collector

# A file goes to each reader whose pattern ends its path. Some harnesses share a pattern, and then look at the content.
_READERS: dict[re.Pattern[str], Callable[[Collector, Path], None]] = {
    re.compile(rf"(^|/)({pattern})$"): read
    for module in (lm_eval, lighteval, inspect_ai, evalscope, verifiers, own)
    for pattern, read in module.FILES
}


def is_score_file(name: str) -> bool:
    """Whether a reader takes the file with this path."""
    return any(pattern.search(name) for pattern in _READERS)


def read_files(folder: Path, names: Sequence[str], answers: IO[str]) -> Scores:
    """Read the named score files of a folder, and write each sample's texts to `answers`.

    Harnesses put the time in their files' names, so of two runs of a task the later is read last, and counts.
    """
    collector = Collector(folder, names, answers)
    for pattern, read in _READERS.items():
        for path in sorted((folder / name for name in names if pattern.search(name)), key=lambda path: path.name):
            try:
                with library_errors(f"{path} is not as its harness writes it", "sweep again"), os_errors(path):
                    read(collector, path)
            except MaterializeError as error:
                collector.report("scores-unreadable", error.message)
    return collector.scores()
