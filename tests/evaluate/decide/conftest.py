import pytest
from support.runs import store_rows


@pytest.fixture
def stored(tmp_path):
    """stored(base, *checkpoints) is a results folder whose rows have these files."""

    def store(base, *checkpoints, folder="results", **fields):
        rows = {f"checkpoint-{step}": files for step, files in enumerate(checkpoints, 1)}
        return store_rows(tmp_path / folder, ({"base": base} if base else {}) | rows, **fields)

    return store
