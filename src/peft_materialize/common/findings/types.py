"""A finding, and the catalogue's entry for its code."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct, structs

# wrong: the files or a measurement show that the model or the score is not the one asked for.
# doubt: it cannot be settled.
# note: harmless, or what the user's own flag asked for.
Severity = Literal["wrong", "doubt", "note"]


@dataclass(frozen=True)
class Kind:
    """`meaning` and `hint` make the code's row in docs/findings.md."""

    severity: Severity
    meaning: str
    hint: str


class Finding(Struct, frozen=True):
    """Make one with `finding(code, message)`, which takes the severity from the catalogue."""

    code: str
    severity: Severity
    message: str
    hint: str
    accepted: bool = False


def findings_as_json(findings: Iterable[Finding]) -> list[dict[str, Any]]:
    return [structs.asdict(one) for one in findings]


def warnings_in(findings: Iterable[Finding]) -> list[str]:
    """What the `warnings` lists hold."""
    return [one.message for one in findings if one.severity != "note"]
