"""What the routes and their client agree on."""

from typing import Any

import msgspec
from msgspec import Struct

from peft_materialize.common.errors import CheckFailed, EnvironmentFailure, MaterializeError
from peft_materialize.common.findings import Finding, Refused, findings_as_json

from .refusals import Forbidden, NoUsableModel, RestartNeeded

STATUS_PATH = "/v1/materialize"
SWAP_PATH = "/v1/materialize/swap"
KEY_HEADER = "x-materialize-key"  # on each answer that the model took part in
TURN_HEADER = "x-materialize-turn"  # new after each swap and start, so that a swap away and back shows
# How many requests the model has answered: in all, and under the served merge's own name. Several API servers in
# front of one engine cannot count them, and leave both out.
ANSWERED_HEADER = "x-materialize-answered"
ANSWERED_BY_NAME_HEADER = "x-materialize-answered-by-name"
TRAFFIC_HEADER = "x-materialize-traffic"  # a `Traffic` as JSON, which is left out in the same case
UNCOUNTED_HEADER = "x-materialize-uncounted"  # on our own requests, which must not pass for an evaluation's

# For each `kind` of a failed answer: the error, and its HTTP status. A subclass stands before its parent.
_ERRORS: dict[str, tuple[type[MaterializeError], int]] = {
    "restart_needed": (RestartNeeded, 400),
    "check_failed": (CheckFailed, 400),
    "forbidden": (Forbidden, 403),
    "no_usable_model": (NoUsableModel, 500),
    "failed": (EnvironmentFailure, 500),
    "refused": (MaterializeError, 400),
}


class Served(Struct, frozen=True, kw_only=True):
    """The answer of both routes."""

    key: str
    name: str  # the model's name for this merge alone, which is also the path of its tokenizer
    base: str
    adapters: list[str]
    model: str | None = None
    delta_kept: float | None = None
    options: dict[str, Any] = {}  # those that are part of the key
    base_digest: str = ""
    quantization: str | None = None  # the engine's
    findings: list[Finding] = []
    warnings: list[str] = []

    @property
    def label(self) -> str:
        """The served model's inputs, for a message."""
        return self.model or " + ".join([self.base, *self.adapters])


def error_answer(error: MaterializeError) -> tuple[dict[str, Any], int]:
    """Return the body and the HTTP status with which a route reports an error."""
    kind = next(kind for kind, (error_type, _) in _ERRORS.items() if isinstance(error, error_type))
    _, status = _ERRORS[kind]
    findings = findings_as_json(error.findings if isinstance(error, Refused) else ())
    return {"error": error.message, "hint": error.hint, "kind": kind, "findings": findings}, status


def error_from(answer: dict[str, Any]) -> MaterializeError | None:
    """Return the error that `error_answer` was given, or None for any other answer."""
    kind = str(answer.get("kind"))
    if kind not in _ERRORS:
        return None
    error_type, _ = _ERRORS[kind]
    message = str(answer.get("error"))
    hint = answer.get("hint")
    if not answer.get("findings"):
        return error_type(message, hint)
    refusal = Refused(message, hint)
    refusal.findings = msgspec.convert(answer["findings"], list[Finding])
    return refusal
