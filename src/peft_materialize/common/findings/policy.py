"""Decides which findings refuse a result. This is the only place where `--strict` and `--accept` are applied."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from peft_materialize.common.errors import CheckFailed

from .types import Finding

_MOST_FINDINGS_SHOWN = 8


class Refused(CheckFailed):
    """The policy refused a result. `findings` holds all of its findings, including those that would have passed."""

    findings: Sequence[Finding] = ()


@dataclass(frozen=True)
class Policy:
    """The user's `--strict`, and the codes that they passed to `--accept`."""

    strict: bool = False
    accept: tuple[str, ...] = ()

    def judge(self, findings: Iterable[Finding]) -> list[Finding]:
        """Return the findings without duplicates, each marked as accepted only if this policy accepts its code."""
        marked = (replace(finding, accepted=finding.code in self.accept) for finding in findings)
        return list(dict.fromkeys(marked))

    def refuses(self, finding: Finding) -> bool:
        """Return whether this finding stops the result. A doubt does so only under `--strict`, and a note never."""
        is_grave = finding.severity == "wrong" or (self.strict and finding.severity == "doubt")
        return is_grave and finding.code not in self.accept

    def enforce(self, findings: Iterable[Finding]) -> list[Finding]:
        """Raise `Refused` if any finding stops the result. Otherwise return the findings as they should be stored."""
        judged = self.judge(findings)
        refused = [finding for finding in judged if self.refuses(finding)]
        if refused:
            error = Refused(_message(refused), _hint(refused))
            error.findings = judged
            raise error
        return judged


def _message(refused: list[Finding]) -> str:
    lines = [f"{finding.message} [{finding.code}]" for finding in refused[:_MOST_FINDINGS_SHOWN]]
    if len(refused) > _MOST_FINDINGS_SHOWN:
        lines.append(f"and {len(refused) - _MOST_FINDINGS_SHOWN} more")
    if all(finding.severity == "doubt" for finding in refused):
        lines[0] = f"--strict refuses a doubt: {lines[0]}"
    return "\n  ".join(lines)


def _hint(refused: list[Finding]) -> str:
    fixes = "; ".join(dict.fromkeys(finding.hint for finding in refused))
    flags = " ".join(dict.fromkeys(f"--accept {finding.code}" for finding in refused))
    return f"{fixes}. To take the result as it is, pass {flags}"
