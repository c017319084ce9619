"""What the routes and their client agree on."""

from typing import Any

from msgspec import Struct

from ..errors import CheckFailed, EnvironmentFailure, MaterializeError
from .refusals import Forbidden, NoUsableModel, RestartNeeded

STATUS_PATH = "/v1/materialize"
SWAP_PATH = "/v1/materialize/swap"
KEY_HEADER = "x-materialize-key"  # on each answer that the model took part in
TURN_HEADER = "x-materialize-turn"  # new after each swap and start, so that a swap away and back shows
ANSWERED_HEADER = "x-materialize-answered"  # how many other requests the server has taken

# An answer's `kind` -> the error, and its HTTP status. A subclass stands before its parent.
ERRORS: dict[str, tuple[type[MaterializeError], int]] = {
    "restart_needed": (RestartNeeded, 400),
    "check_failed": (CheckFailed, 400),
    "forbidden": (Forbidden, 403),
    "no_usable_model": (NoUsableModel, 500),
    "failed": (EnvironmentFailure, 500),
    "refused": (MaterializeError, 400),
}


class Served(Struct, frozen=True):
    """The answer of both routes."""

    key: str
    base: str
    adapters: list[str]
    model: str | None = None
    delta_kept: float | None = None
    warnings: list[str] = []


def error_answer(error: MaterializeError) -> tuple[dict[str, Any], int]:
    kind, status = next((kind, status) for kind, (cls, status) in ERRORS.items() if isinstance(error, cls))
    return {"error": error.message, "hint": error.hint, "kind": kind}, status
