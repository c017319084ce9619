"""A job's progress and outcome, as HTML."""

from html import escape

from ..errors import Cancelled, MaterializeError
from ..execute import Result
from ..progress import Progress
from ..reports.pages import heat_maps_html
from ..reports.words import summary
from ..units import format_size

_BLUE, _AMBER, _RED, _GREY = "#2563eb", "#d97706", "#b91c1c", "#6b7280"


class Watched(Progress):
    def __init__(self) -> None:
        super().__init__()
        self.stage, self.total, self.done = "starting", 0, 0
        self.note = ""  # the latest
        self.warnings: list[str] = []

    def on_stage(self, name: str, total_bytes: int) -> None:
        self.stage, self.total, self.done, self.note = name, total_bytes, 0, ""

    def on_bytes(self, count: int) -> None:
        self.done += count

    def on_note(self, message: str) -> None:
        self.note = message

    def on_warning(self, message: str) -> None:
        self.warnings.append(message)


def _notice(title: str, text: str, colour: str) -> str:
    return f'<p class="notice" style="border-color:{colour}"><b>{title}</b> {escape(text)}</p>'


def _warnings(progress: Watched) -> str:
    return "".join(_notice("Warning:", warning, _AMBER) for warning in progress.warnings)


def progress_html(progress: Watched, waiting: str | None) -> str:
    total, done = progress.total, progress.done
    doing = "working" if 0 < total <= done else progress.stage  # a full bar would look like the end, or like a hang
    stage = "cancelling" if progress.cancelled.is_set() else escape(waiting or progress.note or doing)
    if done >= total:
        return f"<p>{stage} …</p><progress></progress>{_warnings(progress)}"
    amount = f"{format_size(done)} of {format_size(total)}"
    return f'<p>{stage}: {amount}</p><progress max="{total}" value="{done}"></progress>{_warnings(progress)}'


def failure_html(error: MaterializeError, progress: Watched) -> str:
    if isinstance(error, Cancelled):
        note = _notice("Note:", progress.note, _GREY) if progress.note else ""
        return _notice("Cancelled.", "No model was published.", _GREY) + note + _warnings(progress)
    hint = _notice("What to do:", error.hint, _RED) if error.hint else ""
    return _notice("Not merged:", error.message, _RED) + hint + _warnings(progress)


def result_html(result: Result, command: str, progress: Watched, seconds: float) -> str:
    parts = [_notice("Preview:" if result.plan else "Done:", summary(result, seconds), _BLUE)]
    if progress.cancelled.is_set() and not result.plan:
        parts.append(_notice("Warning:", "Cancel came too late: the model was already being published.", _AMBER))
    if result.url:
        parts.append(f'<p><a href="{escape(result.url)}" target="_blank">{escape(result.url)}</a></p>')
    elif not result.plan:
        parts.append(f"<p>The model is in <code>{escape(str(result.path))}</code></p>")
    parts += [_warnings(progress), f"<p>The same from a terminal: <code>{escape(command)}</code></p>"]
    if not result.plan:
        return "".join([*parts, heat_maps_html(result.manifest)])
    merged = [name for name, tensor in result.plan["tensors"].items() if tensor["merged"]]
    heading = f"{len(merged)} of {len(result.plan['tensors'])} tensors of {escape(result.base)} change"
    names = escape("\n".join(merged))
    return "".join([*parts, f"<details><summary>{heading}</summary><pre>{names}</pre></details>"])
