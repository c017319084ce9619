"""outcome.json as releases cf01df3 and 755396f wrote it: with warnings as plain text, and no record of its inputs."""

import os
from typing import Any

from peft_materialize.common.findings import Finding, findings_as_json


def is_older(outcome: dict[str, Any]) -> bool:
    return "findings" not in outcome


def upgraded(outcome: dict[str, Any], of_merge: list[Finding]) -> dict[str, Any]:
    """Its own warnings were about its score files, which are read again. The merge's were in the manifest alone."""
    findings = [] if outcome.get("name") == "base" else of_merge
    scripts = {os.path.normpath(name): digest for name, digest in outcome.get("scripts", {}).items()}
    return outcome | {"findings": findings_as_json(findings), "inputs": scripts, "some_inputs": True}
