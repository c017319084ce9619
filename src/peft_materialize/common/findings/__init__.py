"""What is known or suspected about a result, and whether that lets it out.

An audit turns facts into findings, `Policy.enforce` refuses or passes them, and they are stored with the result.
"""

from .catalogue import CATALOGUE, finding
from .policy import Policy, Refused
from .types import Finding, findings_as_json, warnings_in

__all__ = ["CATALOGUE", "Finding", "Policy", "Refused", "finding", "findings_as_json", "warnings_in"]
