"""The Gradio page."""

import html
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import gradio

from ..errors import Cancelled, MaterializeError
from ..execute import Result, run_recipe
from ..options.parsers import OneOf, parse_switch
from ..progress import Progress
from ..report.pages import heat_maps_html
from ..report.words import summary
from ..units import format_size
from .form import FIELDS, FOLDER, HUB, Form, shown_default


class _Watched(Progress):
    def __init__(self) -> None:
        super().__init__()
        self.stage, self.total, self.done = "starting", 0, 0
        self.warnings: list[str] = []

    def on_stage(self, name: str, total_bytes: int) -> None:
        self.stage, self.total, self.done = name, total_bytes, 0

    def on_bytes(self, count: int) -> None:
        self.done += count

    def on_warning(self, message: str) -> None:
        self.warnings.append(message)

    def as_html(self) -> str:
        stage = "cancelling" if self.cancelled.is_set() else html.escape(self.stage)
        if not self.total:
            return f'<p>{stage} …</p><progress style="width:100%"></progress>'
        amount = f"{format_size(min(self.done, self.total))} of {format_size(self.total)}"
        return (
            f'<p>{stage}: {amount}</p><progress style="width:100%" max="{self.total}" value="{self.done}"></progress>'
        )


def _notice(title: str, text: str, colour: str) -> str:
    style = f"border-left:4px solid {colour};padding:.4rem .8rem;white-space:pre-wrap;overflow-wrap:anywhere"
    return f'<p style="{style}"><b>{title}</b> {html.escape(text)}</p>'


def _outcome(result: Result, form: Form, progress: _Watched, seconds: float) -> str:
    parts = [_notice("Preview:" if result.plan else "Done:", summary(result, seconds), "#2563eb")]
    parts += [_notice("Warning:", warning, "#d97706") for warning in progress.warnings]
    if result.url:
        parts.append(f'<p><a href="{html.escape(result.url)}" target="_blank">{html.escape(result.url)}</a></p>')
    elif not result.plan:
        parts.append(f"<p>The model is in <code>{html.escape(str(result.path))}</code></p>")
    parts.append(f"<p>The same from a terminal: <code>{html.escape(form.command())}</code></p>")
    if not result.plan:
        return "".join([*parts, heat_maps_html(result.manifest)])
    merged = [name for name, tensor in result.plan["tensors"].items() if tensor["merged"]]
    heading = f"{len(merged)} of {len(result.plan['tensors'])} tensors of {html.escape(result.base)} change"
    names = html.escape("\n".join(merged))
    return "".join([*parts, f"<details><summary>{heading}</summary><pre>{names}</pre></details>"])


class _Jobs:
    """The running job of each browser tab."""

    def __init__(self, hub_only: bool) -> None:
        self._hub_only = hub_only
        self._running: dict[str | None, _Watched] = {}
        self._lock = threading.Lock()

    def run(self, form: Form, tab: str | None, preview: bool) -> Iterator[str]:
        began, progress = time.monotonic(), _Watched()
        with self._lock:
            is_first = self._running.setdefault(tab, progress) is progress
        if not is_first:
            return
        pool = ThreadPoolExecutor(1)
        try:
            job = pool.submit(run_recipe, form.recipe(self._hub_only, preview), progress)
            while wait([job], 0.25).not_done:
                yield form.without_token(progress.as_html())
            page = _outcome(job.result(), form, progress, time.monotonic() - began)
        except Cancelled:
            page = _notice("Cancelled.", "Nothing was published.", "#6b7280")
        except MaterializeError as error:
            page = _notice("Not merged:", error.message, "#b91c1c")
            page += _notice("What to do:", error.hint, "#b91c1c") if error.hint else ""
        finally:
            progress.cancelled.set()  # also when the tab was closed
            pool.shutdown(wait=False)
            del self._running[tab]
        yield form.without_token(page)

    def cancel(self, tab: str | None) -> None:
        if progress := self._running.get(tab):
            progress.cancelled.set()


def _control(name: str) -> Any:
    one = FIELDS[name]
    shown = {"value": shown_default(one), "label": one.label, "elem_id": name}
    if isinstance(one.parse, OneOf):
        return gradio.Dropdown(one.parse.choices, info=one.help, **shown)
    return gradio.Checkbox(**shown) if one.parse is parse_switch else gradio.Textbox(info=one.help, **shown)


def _form(token: str, kind: str, destination: str, *values: Any) -> Form:
    return Form(token, kind, destination, dict(zip(FIELDS, values, strict=True)))


def build_page(hub_only: bool) -> Any:
    jobs = _Jobs(hub_only)

    def preview(request: gradio.Request, *values: Any) -> Iterator[str]:
        yield from jobs.run(_form(*values), request.session_hash, preview=True)

    def merge(request: gradio.Request, *values: Any) -> Iterator[str]:
        yield from jobs.run(_form(*values), request.session_hash, preview=False)

    def cancel(request: gradio.Request) -> None:
        jobs.cancel(request.session_hash)

    with gradio.Blocks(title="materialize", analytics_enabled=False) as page:
        gradio.Markdown("# materialize\nMerge a PEFT adapter into its base model.")
        note = "Used for this request alone" if hub_only else "Leave it empty to use this machine's login"
        token = gradio.Textbox(label="Hub token", type="password", info=note, elem_id="token")
        with gradio.Row():
            controls = {name: _control(name) for name, one in FIELDS.items() if one.parse is not parse_switch}
        with gradio.Row():
            kinds = [HUB] if hub_only else [FOLDER, HUB]
            kind = gradio.Radio(kinds, value=kinds[0], label="Write to", visible=not hub_only, elem_id="kind")
            target = "owner/name" if hub_only else "A new folder, or owner/name"
            destination = gradio.Textbox(label="Destination", info=target, elem_id="destination")
        with gradio.Row():
            controls |= {name: _control(name) for name in FIELDS if name not in controls}
        with gradio.Row():
            buttons = {
                name: gradio.Button(name.capitalize(), elem_id=name, variant=variant)
                for name, variant in (("preview", "secondary"), ("merge", "primary"), ("cancel", "stop"))
            }
        status = gradio.HTML(elem_id="status")
        fields = [token, kind, destination, *(controls[name] for name in FIELDS)]
        buttons["preview"].click(preview, fields, status, show_progress="hidden", concurrency_limit=4)
        buttons["merge"].click(merge, fields, status, show_progress="minimal", concurrency_limit=2)
        buttons["cancel"].click(cancel, queue=False)
        page.unload(cancel)
    return page
