"""Merge a PEFT adapter into its base model: right or refused, whole or absent.

The public API is the names below, `peft_materialize.trainer` and `peft_materialize.vllm`. All else is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .common.errors import MaterializeError
from .common.version import __version__

if TYPE_CHECKING:
    from .api import compare, materialize, merged, report, ship, sweep, verify
    from .evaluate.attempts.evaluators.function import EvaluationJob
    from .evaluate.decide.comparison import Comparison
    from .evaluate.ship.flow import Shipped
    from .evaluate.sweep_result import SweepResult
    from .merge.checks.verification import Verification
    from .merge.merged_model import MergedModel
    from .merge.pipeline import Result

__all__ = [
    "Comparison", "EvaluationJob", "MaterializeError", "MergedModel", "Result", "Shipped", "SweepResult",
    "Verification", "__version__", "compare", "materialize", "merged", "report", "ship", "sweep", "verify",
]  # fmt: skip
_OUTSIDE_API = {
    "Comparison": ".evaluate.decide.comparison",
    "EvaluationJob": ".evaluate.attempts.evaluators.function",
    "Shipped": ".evaluate.ship.flow",
    "SweepResult": ".evaluate.sweep",
}


def __getattr__(name: str) -> Any:
    """The API is imported on first use, since every vLLM beside us imports this package for its plugin."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_OUTSIDE_API.get(name, ".api"), __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
