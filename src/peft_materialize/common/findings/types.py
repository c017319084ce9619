"""A finding, and the catalogue's entry for its code."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct, structs

# wrong: the files or a measurement show that the model or the score is not the one asked for.
# doubt: the result may be wrong, and the files cannot settle it.
# note: it is harmless, or the user's own flag asked for it.
Severity = Literal["wrong", "doubt", "note"]


@dataclass(frozen=True)
class CatalogueEntry:
    """The catalogue's entry for one code. Its row in docs/findings.md is generated from it."""

    severity: Severity
    meaning: str
    hint: str


class Finding(Struct, frozen=True):
    """One problem with one result. Create it with `finding(code, message)`, which looks the code up."""

    code: str
    severity: Severity
    message: str
    hint: str
    accepted: bool = False  # the user passed its code to --accept


def findings_as_json(findings: Iterable[Finding]) -> list[dict[str, Any]]:
    """Return the findings as plain dicts, as they appear in JSON output."""
    return [structs.asdict(finding) for finding in findings]


def warnings_in(findings: Iterable[Finding]) -> list[str]:
    """Return the messages of all findings except notes, for the `warnings` list of a result."""
    return [finding.message for finding in findings if finding.severity != "note"]
