"""Every code, with its severity and its fix. Users put codes in scripts, so a released one keeps its name."""

from peft_materialize.common.findings.types import Finding

from . import checkpoints, merges, scores, serving, sweeps

SUBJECTS = {
    "A merge": merges.KINDS,
    "A checkpoint's files": checkpoints.KINDS,
    "Serving": serving.KINDS,
    "Scores": scores.KINDS,
    "A sweep's task": sweeps.KINDS,
}
CATALOGUE = {code: kind for kinds in SUBJECTS.values() for code, kind in kinds.items()}
# A released code that was joined with another -> that other. `--accept` takes both.
JOINED = {"head-ignored": "head-tied"}


def finding(code: str, message: str, hint: str | None = None) -> Finding:
    """`message` says what and where. `hint` replaces the catalogue's fix by one that fits this case."""
    kind = CATALOGUE[code]
    return Finding(code, kind.severity, message, hint or kind.hint)
