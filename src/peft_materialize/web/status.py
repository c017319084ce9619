"""Renders a job's progress and outcome as HTML. Each function escapes the text that it is given."""

from collections.abc import Iterable
from html import escape

from peft_materialize.common.errors import Cancelled, MaterializeError, OutcomeUnknown
from peft_materialize.common.findings import Finding, Refused
from peft_materialize.common.progress import Progress
from peft_materialize.common.units import format_size
from peft_materialize.evaluate.reports.pages import heat_maps_html
from peft_materialize.evaluate.reports.words import summary
from peft_materialize.merge.pipeline import Result

from .form import Form
from .hints import hint_for_page

_BLUE = "#2563eb"
_AMBER = "#d97706"
_RED = "#b91c1c"
_GREY = "#6b7280"
_COLOURS = {"wrong": _RED, "doubt": _AMBER, "note": _GREY}


class PageProgress(Progress):
    """Keeps a job's latest progress, for the page to poll."""

    def __init__(self) -> None:
        super().__init__()
        self.stage = "starting"
        self.total = 0  # the bytes of this stage
        self.done = 0
        self.note = ""  # the latest of this stage
        self.warnings: list[str] = []

    def on_stage(self, name: str, total_bytes: int) -> None:
        self.stage = name
        self.total = total_bytes
        self.done = 0
        self.note = ""

    def on_bytes(self, count: int) -> None:
        self.done += count

    def on_note(self, message: str) -> None:
        self.note = message

    def on_warning(self, message: str) -> None:
        self.warnings.append(message)

    def on_finding(self, finding: Finding) -> None:
        """Ignore the finding, since the page takes all findings from the job's result."""


def _notice(title: str, text: str, colour: str) -> str:
    return f'<p class="notice" style="border-color:{colour}"><b>{title}</b> {escape(text)}</p>'


def _warnings(progress: PageProgress) -> str:
    return "".join(_notice("Warning:", warning, _AMBER) for warning in progress.warnings)


def _findings(findings: Iterable[Finding], form: Form) -> str:
    parts = []
    for finding in findings:
        title = finding.severity.capitalize()
        text = f"{finding.message} [{finding.code}]"
        if finding.accepted:
            title += ", accepted"
        elif finding.severity != "note":
            text += f"\nWhat to do: {hint_for_page(finding.hint, form)}"
        parts.append(_notice(f"{title}:", text, _COLOURS[finding.severity]))
    return "".join(parts)


def _command(command: str) -> str:
    return f"<p>The same from a terminal: <code>{escape(command)}</code></p>" if command else ""


def not_started_html(button: str) -> str:
    """Say that a press did nothing, because the tab's merge was running."""
    text = f"{button} was pressed while this tab's merge was running, and did nothing. Below is that earlier merge."
    return _notice("Not started:", text, _AMBER)


def progress_html(progress: PageProgress, waiting: str | None) -> str:
    """Render a progress bar. `waiting` says why the job has not started, if it has not."""
    total = progress.total
    done = progress.done
    doing = "working" if 0 < total <= done else progress.stage  # a full bar would look like the end, or like a hang
    stage = "cancelling" if progress.cancelled.is_set() else escape(waiting or progress.note or doing)
    if done >= total:
        return f"<p>{stage} …</p><progress></progress>{_warnings(progress)}"
    amount = f"{format_size(done)} of {format_size(total)}"
    return f'<p>{stage}: {amount}</p><progress max="{total}" value="{done}"></progress>{_warnings(progress)}'


def cancelled_html(progress: PageProgress) -> str:
    """Render a cancelled job, with the note on what became of its repo."""
    note = _notice("Note:", progress.note, _GREY) if progress.note else ""
    return _notice("Cancelled.", "No model was published.", _GREY) + note + _warnings(progress)


def failure_html(error: MaterializeError, form: Form, command: str, progress: PageProgress) -> str:
    """Render an error or a refusal. `command` is the same job for a terminal, or empty."""
    if isinstance(error, Cancelled):
        return cancelled_html(progress)
    if isinstance(error, Refused):
        text = "the result would not be the model that was trained. Mend what is wrong, or accept it below."
        # The page's CSS shows the Accept button while an element has this class.
        why = f'<div class="refused">{_notice("Not merged:", text, _RED)}{_findings(error.findings, form)}</div>'
    else:
        hint = _notice("What to do:", hint_for_page(error.hint, form), _RED) if error.hint else ""
        title = "Outcome unknown:" if isinstance(error, OutcomeUnknown) else "Not merged:"
        why = _notice(title, error.message, _RED) + hint
    return why + _warnings(progress) + _command(command)


def result_html(result: Result, form: Form, command: str, progress: PageProgress, seconds: float) -> str:
    """Render a finished merge with its heat maps, or a preview with the tensors that would change."""
    parts = [_notice("Preview:" if result.plan else "Done:", summary(result, seconds), _BLUE)]
    if progress.cancelled.is_set() and not result.plan:
        parts.append(_notice("Warning:", "Cancel came too late: the model was already being published.", _AMBER))
    if result.url and result.url.startswith(("http://", "https://")):
        parts.append(f'<p><a href="{escape(result.url)}" target="_blank">{escape(result.url)}</a></p>')
    elif not result.plan:
        parts.append(f"<p>The model is in <code>{escape(str(result.url or result.path))}</code></p>")
    parts += [_findings(result.findings, form), _warnings(progress), _command(command)]
    if not result.plan:
        return "".join([*parts, heat_maps_html(result.manifest)])
    merged = [name for name, tensor in result.plan["tensors"].items() if tensor["merged"]]
    heading = f"{len(merged)} of {len(result.plan['tensors'])} tensors of {escape(result.base)} change"
    names = escape("\n".join(merged))
    return "".join([*parts, f"<details><summary>{heading}</summary><pre>{names}</pre></details>"])
