"""Findings: the problems that are known or suspected in a result, each with a stable code.

An audit turns facts into findings. `Policy.enforce` then refuses the result or lets it pass, and the findings of a
result that passes are stored with it. `catalogue/` lists every code.
"""

from .catalogue import CATALOGUE, JOINED, finding
from .policy import Policy, Refused
from .types import Finding, findings_as_json, warnings_in

__all__ = ["CATALOGUE", "JOINED", "Finding", "Policy", "Refused", "finding", "findings_as_json", "warnings_in"]
