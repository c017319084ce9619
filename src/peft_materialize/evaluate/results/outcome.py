"""How one evaluation of one row ended. A row's outcome.json shows this for its current attempt."""

from collections.abc import Container, Iterable
from pathlib import Path
from typing import Literal, Self

import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from peft_materialize.common.errors import MaterializeError, library_errors
from peft_materialize.common.files.disk import replace_file
from peft_materialize.common.files.text import json_bytes, read_object
from peft_materialize.common.findings import Finding, Policy, warnings_in
from peft_materialize.common.options.places import Place, as_place

SCHEMA = "materialize_sweep_v1"
OUTCOME, LOG = "outcome.json", "command.log"
BASE = "base"
# partial: a race has scored some of its items. dropped: and went on without it. The last two are never stored
# with an attempt, but computed when the table is read.
Status = Literal["running", "ok", "failed", "skipped", "interrupted", "partial", "dropped", "outdated"]


class Timings(Struct, frozen=True):
    """Where an evaluation's time went, in seconds."""

    model: float = 0.0  # the merge, or the swap
    server_start: float = 0.0
    warm_up: float = 0.0  # waiting for a warm harness's one start
    harness_start: float | None = None  # until the harness was ready for its first item. None: it does not tell
    command: float = 0.0  # all of it, with its start

    def __add__(self, other: "Timings") -> "Timings":
        starts = [seconds for seconds in (self.harness_start, other.harness_start) if seconds is not None]
        return Timings(
            round(self.model + other.model, 3),
            round(self.server_start + other.server_start, 3),
            round(self.warm_up + other.warm_up, 3),
            round(sum(starts), 3) if starts else None,
            round(self.command + other.command, 3),
        )


class Outcome(Struct, kw_only=True, tag_field="schema", tag=SCHEMA):
    """One evaluation of one row, as docs/sweep-reference.md describes it."""

    name: str
    step: int
    run: str | UnsetType = UNSET  # with several --checkpoints
    scale: float | UnsetType = UNSET  # with --scales
    evaluation: str | UnsetType = UNSET  # with --evaluation
    checkpoint: str
    moved_to: str | UnsetType = UNSET  # where a later sweep found the same checkpoint
    found_by: str | UnsetType = UNSET  # the run or the glob, if that is not the checkpoint's parent
    command: list[str]
    status: Status = "running"
    key: str | None = None
    exit_code: int | None = None
    error: str | None = None
    delta_kept: float | None = None
    metrics: dict[str, int | float] = {}
    stderr: dict[str, float] | UnsetType = UNSET  # of the metrics that have one
    n: dict[str, int] | UnsetType = UNSET  # their counts of questions
    lower_is_better: list[str] = []
    higher_is_better: list[str] | UnsetType = UNSET
    items: int | UnsetType = UNSET  # how many a race has scored
    # Where the harness or the server tells: how many answers were generated, and how many of them were lost.
    answers: int | UnsetType = UNSET
    empty: int | UnsetType = UNSET
    cut_off: int | UnsetType = UNSET  # by the token limit
    token_limit: int | UnsetType = UNSET
    host: str
    started: str
    finished: str | UnsetType = UNSET
    seconds: float | UnsetType = UNSET
    timings: Timings | UnsetType = UNSET
    findings: list[Finding] = []
    warnings: list[str] = []
    evaluations: "dict[str, Outcome] | UnsetType" = UNSET  # in the table: the named ones that this row is joined from

    # The sweep's own notes.
    attempt: str | UnsetType = UNSET  # the id of the attempt that made this folder
    model_id: str | UnsetType = UNSET  # of the checkpoint's files, the base and the options
    options_id: str | UnsetType = UNSET  # of the base, the first stages and the options
    base_id: str | UnsetType = UNSET  # the same without the scale, which the base's row shares with the others
    verified: str | None = None  # the digest of the logit check that its model passed
    weights_id: str | UnsetType = UNSET  # equal for rows whose weights may be equal
    inputs: dict[str, str] = {}  # digests of the files that the scores depend on
    parts: list[str] | UnsetType = UNSET  # the subfolders that hold a race's rounds
    refused: bool | UnsetType = UNSET  # the command succeeded, and a finding failed the row

    @property
    def path(self) -> Place:
        """Where its checkpoint was last seen."""
        return as_place(self.moved_to or self.checkpoint)

    @property
    def run_place(self) -> Place:
        """The --checkpoints that it was found by."""
        return as_place(self.found_by) if self.found_by else self.path.parent

    @property
    def series(self) -> str:
        """The line of a chart that it lies on. Empty for a sweep of one run at one scale."""
        return (self.run or "") + ("" if self.scale is UNSET else f"@{self.scale:.15g}")

    @property
    def label(self) -> str:
        """The row's name, with the evaluation's if it has one."""
        return f"{self.name}/{self.evaluation}" if self.evaluation else self.name

    @property
    def is_evaluated(self) -> bool:
        """Whether its command ran to the end, on every item."""
        return self.status == "ok" or bool(self.refused)

    def with_findings(self, new: Iterable[Finding], replacing: Container[str] = ()) -> Self:
        """Return it with the `new` findings added, and without those whose codes are in `replacing`."""
        kept = [finding for finding in self.findings if finding.code not in replacing]
        findings = list(dict.fromkeys([*kept, *new]))
        return replace(self, findings=findings, warnings=warnings_in(findings))

    def judged(self, policy: Policy) -> Self:
        """With the status that its findings give it under this policy, whatever an earlier command accepted."""
        judged = replace(self, findings=policy.judge(self.findings))
        if not (self.is_evaluated or self.status in ("partial", "dropped")):
            return judged
        if causes := [f"{found.message} [{found.code}]" for found in judged.findings if policy.refuses(found)]:
            return replace(judged, status="failed", refused=self.is_evaluated or UNSET, error="; ".join(causes))
        return replace(judged, status="ok", refused=UNSET, error=None) if self.is_evaluated else judged


def read_outcome(folder: Path) -> Outcome | None:
    """None if no sweep wrote the folder's outcome.json, or if it has none."""
    hint = "delete that folder to evaluate its checkpoint again"
    try:
        stored = read_object(folder / OUTCOME)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except MaterializeError as error:
        raise MaterializeError(error.message, hint) from error
    if stored.get("schema") != SCHEMA:
        return None
    with library_errors(f"{folder / OUTCOME} is damaged", hint):
        return msgspec.convert(stored, Outcome)


def write_outcome(folder: Path, outcome: Outcome) -> None:
    """Write outcome.json, unless it already says the same."""
    content = json_bytes(msgspec.to_builtins(outcome))
    path = folder / OUTCOME
    if not path.is_file() or path.read_bytes() != content:
        replace_file(path, content)
