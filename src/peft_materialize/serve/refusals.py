"""The errors that a caller tells apart, also across HTTP."""

from peft_materialize.common.errors import EnvironmentFailure, MaterializeError


class RestartNeeded(MaterializeError):
    """The engine can serve this merge, but only if it is started on it."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message, hint or "start vLLM on it with materialize serve, or on a merged folder")


class Forbidden(MaterializeError):
    """The server does not let a request do this."""


class NoUsableModel(EnvironmentFailure):
    """A swap failed midway, and the last good model did not come back."""


class RestartNeededAndNoUsableModel(RestartNeeded, NoUsableModel):
    """Neither the new model nor the last one could be shown to have landed, as the engine cannot reload this kind."""


class Unreachable(EnvironmentFailure):
    """No server answers."""
