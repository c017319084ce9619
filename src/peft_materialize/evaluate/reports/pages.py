"""`report`: one HTML page with no script and no link to anything outside it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from peft_materialize.common.errors import MaterializeError, library_errors
from peft_materialize.common.files.publish import new_file
from peft_materialize.common.findings import Finding, Policy
from peft_materialize.common.units import format_size
from peft_materialize.evaluate.decide.compare import WhatToCompare, compare_folders
from peft_materialize.evaluate.decide.comparison import Comparison
from peft_materialize.evaluate.results.directions import Directions
from peft_materialize.evaluate.results.rows import stored_evaluations
from peft_materialize.merge.manifest import read_manifest
from peft_materialize.merge.planning.audits.results import stored_findings

from .heat_maps import heat_maps
from .merge_page import merge_page
from .sweep_page import sweep_page

_MARK = b'<meta name="generator" content="peft-materialize">'
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("peft_materialize.evaluate.reports"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["size"] = format_size


def heat_maps_html(manifest: dict[str, Any]) -> str:
    """Return a merge's heat maps with their own styles, to be put into any page."""
    return _TEMPLATES.get_template("heat_maps.html").render(maps=heat_maps(manifest.get("tensors", {})))


def sweep_html(folders: Sequence[Path], comparison: Comparison, policy: Policy) -> str:
    """Return the page of a comparison."""
    return _TEMPLATES.get_template("sweep.html").render(sweep_page(folders, comparison, policy))


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return _MARK in file.read(1024)


def write_report(
    folders: Sequence[Path], target: Path, directions: Directions, wanted: WhatToCompare, policy: Policy
) -> list[Finding]:
    """Write the page, and return the findings, for the gate. It is written in any case, since it explains them."""
    with library_errors(f"the records in {', '.join(map(str, folders))} are damaged", "merge or sweep it again"):
        manifest = read_manifest(folders[0]) if len(folders) == 1 else None
        if manifest:
            page = _TEMPLATES.get_template("merge.html").render(merge_page(manifest))
            findings = policy.judge(stored_findings(manifest))
        elif len(folders) == 1 and folders[0].is_dir() and not stored_evaluations(folders[0]):
            raise MaterializeError(
                f"{folders[0]} is neither a merge nor a sweep's results",
                "pass a merge's --output, or a sweep's --results",
            )
        else:
            comparison = compare_folders(folders, directions, wanted, policy)
            page = sweep_html(folders, comparison, policy)
            findings = comparison.findings
    with new_file(target, _is_ours, "choose another name; only an earlier report is replaced") as staged:
        staged.write_text(page, encoding="utf-8", errors="replace")
    return findings
