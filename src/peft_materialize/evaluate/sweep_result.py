"""What `sweep` gives back."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from peft_materialize.common.errors import CheckFailed
from peft_materialize.common.findings import Policy

from . import recap
from .decide.comparison import Comparison
from .results.names import listed


@dataclass(repr=False, kw_only=True)
class SweepResult(Comparison):
    """The comparison of all rows in the folder, earlier sweeps' too."""

    results: Path
    swept: list[str] = field(default_factory=list)  # the rows that this sweep took
    failures: dict[str, str] = field(default_factory=dict)  # its evaluations that failed, with the cause
    is_stopped: bool = False  # the first rows all failed in the same way, so it left the rest
    plan: recap.SweepPlan | None = None  # all that a dry run gives

    def as_json(self) -> dict[str, Any]:
        """Return what --json prints."""
        return {"results": str(self.results), "checkpoints": msgspec.to_builtins(self.rows)} | super().as_json()

    def table(self, metrics: Collection[str] | None = None) -> list[list[str]]:
        """Return the table as text, or for a dry run the plan."""
        if not self.plan:
            return super().table(metrics)
        lines = [[row.name, row.evaluation or "", str(row.would_run), row.reason] for row in self.plan.rows]
        return [["name", "evaluation", "would run", "since"], *lines]

    def check(self, policy: Policy) -> None:
        """Raise if one of this sweep's rows failed. The error has this as its `result`."""
        if not self.is_stopped:
            self.enforce(policy, self.swept)
        if not self.failures:
            return
        name, cause = next(iter(self.failures.items()))
        error = CheckFailed(f"{listed(list(self.failures))} failed. {name}: {cause}")
        if self.is_stopped:
            error = CheckFailed(
                f"{listed(list(self.failures))} failed in the same way, so the sweep stopped. {name}: {cause}",
                "mend that, and sweep again. If only these checkpoints are at fault, leave them out with --steps",
            )
        error.result = self  # type: ignore[attr-defined]
        raise error
