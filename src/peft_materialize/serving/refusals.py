"""The errors that a caller tells apart, also across HTTP."""

from ..errors import EnvironmentFailure, MaterializeError


class RestartNeeded(MaterializeError):
    """vLLM can serve this merge, but only if it is started on it."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message, hint or "start vLLM on it with materialize serve, or on a merged folder")


class Forbidden(MaterializeError):
    """The server does not let a request do this."""


class NoUsableModel(EnvironmentFailure):
    """A swap failed midway, and the last good model did not come back."""


class Unreachable(EnvironmentFailure):
    """No server answers."""


def too_old(lacks: str) -> MaterializeError:
    return MaterializeError(
        f"this vLLM lacks a hook that materialize needs: {lacks}",
        "install vLLM 0.32 or newer, or merge into a folder and start vLLM on that",
    )
