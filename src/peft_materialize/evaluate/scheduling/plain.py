"""The plain sweep and `--watch`: each row in turn, on all items."""

from collections.abc import Container, Sequence

from peft_materialize.evaluate.attempts.job import Request

RequestKey = tuple[str, str | None]  # a row and an evaluation


def next_requests(
    rows: Sequence[str], evaluations: Sequence[str | None], answered: Container[RequestKey]
) -> list[Request]:
    """Request all items of each row and evaluation that has not ended yet."""
    return [Request(row, name) for row in rows for name in evaluations if (row, name) not in answered]
