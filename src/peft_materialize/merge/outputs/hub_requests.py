"""Requests that write to the Hub: how long Cancel waits for them, and what Xet's errors mean."""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from typing import TypeVar

from peft_materialize.common.errors import EnvironmentFailure
from peft_materialize.common.locations.hub_client import no_write_access
from peft_materialize.common.progress import INTERRUPTED, Progress, in_thread

Value = TypeVar("Value")
_SECONDS_AFTER_CANCEL = 5.0
_XET_STATUS = re.compile(r"HTTP status \w+ error \((\d{3})")


class Unanswered(Exception):
    """The request was sent, and may still take effect."""


def awaited(call: Callable[[], Value], progress: Progress) -> Value:
    """For a request that changes a repo. Its answer matters after Cancel too, so it gets a few seconds more."""
    outcome = in_thread(call)
    while not (outcome.done() or progress.cancelled.is_set() or INTERRUPTED.is_set()):
        wait([outcome], 0.1)
    if wait([outcome], _SECONDS_AFTER_CANCEL).not_done:
        raise Unanswered
    return outcome.result()


@contextmanager
def xet_errors(repo: str) -> Iterator[None]:
    """hf_xet raises every HTTP error as a ConnectionError. The status is only in its text, and the reason is lost."""
    try:
        yield
    except ConnectionError as error:
        if not (found := _XET_STATUS.search(str(error))):
            raise
        status = int(found[1])
        if status == 401:
            raise no_write_access(repo, "HTTP 401") from None
        if status in (402, 403, 413):  # the token has just passed the preupload request, which needs write access
            raise EnvironmentFailure(
                f"the Hub's storage refused the upload to {repo} (HTTP {status})",
                "check the account's storage quota, and that the token may still write to the repo",
            ) from None
        raise EnvironmentFailure(f"the Hub's storage answered HTTP {status} for {repo}", "try again later") from None
