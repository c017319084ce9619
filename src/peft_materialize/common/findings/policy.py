"""The gate: the one place where `--strict` and `--accept` are applied."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from peft_materialize.common.errors import CheckFailed

from .types import Finding

_SHOWN = 8


class Refused(CheckFailed):
    """The gate is shut. `findings` has all that was found, whether it passed or not."""

    findings: Sequence[Finding] = ()


@dataclass(frozen=True)
class Policy:
    strict: bool = False
    accept: tuple[str, ...] = ()

    def judge(self, findings: Iterable[Finding]) -> list[Finding]:
        """Each finding once, marked as accepted or not by this policy, whatever an earlier command accepted."""
        return list(dict.fromkeys(replace(one, accepted=one.code in self.accept) for one in findings))

    def refuses(self, finding: Finding) -> bool:
        is_grave = finding.severity == "wrong" or (self.strict and finding.severity == "doubt")
        return is_grave and finding.code not in self.accept

    def enforce(self, findings: Iterable[Finding]) -> list[Finding]:
        """The findings as they are to be stored. Raises `Refused` unless all of them pass."""
        judged = self.judge(findings)
        if refused := [one for one in judged if self.refuses(one)]:
            error = Refused(_message(refused), _hint(refused))
            error.findings = judged
            raise error
        return judged


def _message(refused: list[Finding]) -> str:
    lines = [f"{one.message} [{one.code}]" for one in refused[:_SHOWN]]
    if len(refused) > _SHOWN:
        lines.append(f"and {len(refused) - _SHOWN} more")
    if all(one.severity == "doubt" for one in refused):
        lines[0] = f"--strict refuses a doubt: {lines[0]}"
    return "\n  ".join(lines)


def _hint(refused: list[Finding]) -> str:
    fixes = "; ".join(dict.fromkeys(one.hint for one in refused))
    flags = " ".join(dict.fromkeys(f"--accept {one.code}" for one in refused))
    return f"{fixes}. To take the result as it is, pass {flags}"
