from concurrent.futures import ThreadPoolExecutor

import pytest
from support.runs import Run

from peft_materialize.cli.main import main


@pytest.fixture
def run(warm):
    return Run(warm)


@pytest.fixture
def background(run):
    """background(*flags) starts a sweep of `run` on a thread."""
    with ThreadPoolExecutor(2) as pool:
        yield lambda *flags: pool.submit(main, run.arguments(*flags))
        for hold in run.case.root.glob("hold-*"):
            hold.unlink()
