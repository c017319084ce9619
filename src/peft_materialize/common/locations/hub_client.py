"""Calling huggingface_hub: its errors in our words, and its waits made cancellable."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from peft_materialize.common.errors import EnvironmentFailure, MaterializeError

Value = TypeVar("Value")
Token = str | bool | None


def _causes(error: BaseException | None) -> Iterator[Any]:
    while error is not None:
        yield error
        error = error.__cause__


def _response_of(error: BaseException | None) -> Any:
    for cause in _causes(error):
        if getattr(cause, "response", None) is not None:
            return cause.response
    return None


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status behind an error, or None if no answer came."""
    response = _response_of(error)
    return None if response is None else int(response.status_code)


def is_outage(error: BaseException) -> bool:
    """Return whether an error is a missing answer, a rate limit or a server's error, and not a refusal."""
    status = status_of(error)
    if status is None:
        return not isinstance(error, MaterializeError)
    return status in (408, 429) or status >= 500


def _seconds_to_wait(error: BaseException | None, attempt: int) -> float:
    """Return the wait before the next attempt: as long as the Hub asks, or else twice as long each time."""
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    response = _response_of(error)
    headers: Any = {} if response is None else response.headers
    limit = parse_ratelimit_headers(headers)
    if limit and not limit.remaining:
        return limit.reset_in_seconds + 1.0
    asked = headers.get("retry-after", "")
    if asked.isdigit():
        return float(asked)
    return min(2.0 ** (attempt - 1), 8.0)


def retried(call: Callable[[], Value], max_retries: int = 5, if_unreachable: bool = True) -> Value:
    """Repeat a call during an outage. With `if_unreachable`, a request that got no answer at all is repeated too."""
    from tenacity import Retrying, retry_if_exception, stop_after_attempt

    def may_pass(error: BaseException) -> bool:
        if status_of(error) is not None:
            return is_outage(error)
        return if_unreachable and hasattr(error, "request")  # as the HTTP library's errors have

    attempts = Retrying(
        retry=retry_if_exception(may_pass),
        stop=stop_after_attempt(max_retries + 1),
        wait=lambda state: _seconds_to_wait(state.outcome.exception() if state.outcome else None, state.attempt_number),
        reraise=True,
    )
    return attempts(call)


def list_repo(repo: str, revision: str, token: Token, **backoff: Any) -> tuple[str, dict[str, Any]]:
    """Return the revision's commit, and the client's entry for each of its files."""
    from huggingface_hub import HfApi, RepoFile

    api = HfApi(token=token)
    commit = str(retried(lambda: api.model_info(repo, revision=revision), **backoff).sha)
    entries = retried(lambda: list(api.list_repo_tree(repo, revision=commit, recursive=True)))
    return commit, {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}


@contextmanager
def hub_errors(repo: str, writing: bool = False) -> Iterator[None]:
    """Say what went wrong in our own words. The client's text, which may quote a request, is never passed on."""
    try:
        yield
    except MaterializeError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            raise  # this machine's disk
        raise _translate_error(error, repo, writing) from None


def _reason(error: Exception) -> str:
    """Return ": " and what the Hub itself said, on one line and without the token. It is empty if it said nothing."""
    for cause in _causes(error):
        said = getattr(cause, "server_message", None)
        if not said:
            continue
        token = cause.response.request.headers.get("authorization", "").removeprefix("Bearer ")
        if token:
            said = re.sub(rf"(?<!\w){re.escape(token)}(?!\w)", "***", said)
        return ": " + " ".join(said.split())[:400]
    return ""


def _translate_error(error: Exception, repo: str, writing: bool) -> MaterializeError:
    """Return our error for one of the client's."""
    from huggingface_hub import errors

    status = status_of(error)
    reason = _reason(error)
    if any(isinstance(cause, errors.GatedRepoError) for cause in _causes(error)):
        return MaterializeError(f"{repo} is gated", "accept its terms on the Hub, and set HF_TOKEN")
    if isinstance(error, errors.RevisionNotFoundError):
        return MaterializeError(f"{repo} has no such revision", "check the name after @")
    if isinstance(error, errors.HFValidationError):
        return MaterializeError(f"{repo} is not a valid Hub id", "give one like owner/name")
    if status == 429:
        return EnvironmentFailure(f"the Hub's rate limit was reached for {repo}", "wait, or set HF_TOKEN")
    if status in (402, 403, 413) and re.search(r"storage|quota|\blimit", reason.replace(repo, ""), re.IGNORECASE):
        hint = "free some storage on the Hub, or push to another account" if writing else "try again later"
        return EnvironmentFailure(f"the Hub refused {repo} (HTTP {status}){reason}", hint)
    if writing and (status in (401, 403, 404) or isinstance(error, errors.LocalTokenNotFoundError)):
        return no_write_access(repo, f"HTTP {status}{reason}" if status else "there is no token")
    if status in (401, 403, 404):
        return MaterializeError(
            f"{repo}: no such file or folder, and the Hub has no such repo or keeps it private (HTTP {status})",
            "check the name; for a private repo, set HF_TOKEN",
        )
    if status:
        return EnvironmentFailure(f"the Hub answered HTTP {status} for {repo}{reason}", "try again later")
    return EnvironmentFailure(
        f"cannot reach the Hub for {repo} ({type(error).__name__})",
        "check the network and HF_ENDPOINT" + ("" if writing else "; if it is a path: no such file or folder"),
    )


def no_write_access(repo: str, why: str) -> MaterializeError:
    """Return the error for a token that cannot write to the repo."""
    return MaterializeError(f"no write access to {repo} ({why})", "use a token with write access to it (HF_TOKEN)")
