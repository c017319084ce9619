"""Helpers for requests that write to the Hub: waiting for their answers after Cancel, and reading Xet's errors."""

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
    """Run a request that changes a repo, and return its result.

    Its answer matters after Cancel too, so it then gets a few more seconds before this raises `Unanswered`.
    """
    outcome = in_thread(call)
    while not (outcome.done() or progress.cancelled.is_set() or INTERRUPTED.is_set()):
        wait([outcome], 0.1)
    if wait([outcome], _SECONDS_AFTER_CANCEL).not_done:
        raise Unanswered
    return outcome.result()


@contextmanager
def xet_errors(repo: str) -> Iterator[None]:
    """Turn an HTTP error of the Xet client into one of ours.

    hf_xet raises each as a ConnectionError, with the status only in its text and without the server's reason.
    """
    try:
        yield
    except ConnectionError as error:
        match = _XET_STATUS.search(str(error))
        if not match:
            raise
        status = int(match[1])
        if status == 401:
            raise no_write_access(repo, "HTTP 401") from None
        if status in (402, 403, 413):  # the token has just passed the preupload request, which needs write access
            raise EnvironmentFailure(
                f"the Hub's storage refused the upload to {repo} (HTTP {status})",
                "check the account's storage quota, and that the token may still write to the repo",
            ) from None
        raise EnvironmentFailure(f"the Hub's storage answered HTTP {status} for {repo}", "try again later") from None
