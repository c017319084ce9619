"""Merge a PEFT adapter into its base model: right or refused, whole or absent.

The names below and `peft_materialize.vllm` are the public API. Every other module is private.
"""

from .api import materialize, merged, verify
from .checks.findings import Verification
from .errors import MaterializeError
from .execute import Result
from .merged_model import MergedModel
from .version import __version__

__all__ = [
    "MaterializeError", "MergedModel", "Result", "Verification", "__version__", "materialize", "merged", "verify",
]  # fmt: skip
