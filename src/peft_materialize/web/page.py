"""The Gradio page: its layout, and what its buttons do."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import gradio

from ..errors import MaterializeError
from ..options.declaration import flag_of
from ..options.parsers import OneOf, parse_switch
from .form import ADVANCED, FIELDS, FOLDER, HUB, Form, shown_default
from .jobs import Job, Jobs
from .status import Watched, failure_html

# API clients pass these by position, so new ones go at the end.
_INPUTS = ("token", "base", "adapter", "kind", "destination", "scale", "public", "overwrite", *ADVANCED)
_SHORT_HELP = {
    "adapter": "A checkpoint's folder or Hub id",
    "base": "Empty: the one that the adapter names",
    "scale": "1 is the model as trained, and 0 the base",
}

CSS = """
.gradio-container .app { padding: 8px 16px !important; }
#outcome { position: sticky; top: 8px; align-self: flex-start; max-width: 100%; scroll-margin-top: 8px; }
#status .html-container { padding: 0; }
#status p, #status summary, #status code { overflow-wrap: anywhere; white-space: pre-wrap; }
#status h2 { font-size: 1rem; }
#status pre { overflow-x: auto; }
#status progress { width: 100%; }
#status .notice { border-left: 4px solid; padding: .4rem .8rem; }
@media (max-width: 720px) { #outcome { min-height: 95vh; } }
"""
# Gradio's session ends with a reload. This name lasts as long as the tab, and replaces the last input.
_NAME_THE_TAB = """
sessionStorage.materializeTab ??= crypto.getRandomValues(new Uint32Array(4)).join("-");
return [...values.slice(0, -1), sessionStorage.materializeTab];
"""
_WITH_TAB = f"(...values) => {{ {_NAME_THE_TAB} }}"
_SCROLL = """
const outcome = document.querySelector("#outcome");
if (outcome.getBoundingClientRect().top > innerHeight / 4) outcome.scrollIntoView();
"""
_WITH_TAB_IN_VIEW = f"(...values) => {{ {_SCROLL} {_NAME_THE_TAB} }}"


def _control(name: str) -> Any:
    """Hints name flags, so each control shows its own."""
    one = FIELDS[name]
    shown = {"value": shown_default(one), "label": f"{one.label} ({flag_of(name)})", "elem_id": name}
    if isinstance(one.parse, OneOf):
        left_out = [("left out", "")] if one.default is None else []
        return gradio.Dropdown([*left_out, *one.parse.choices], info=one.help, filterable=False, **shown)
    if one.parse is parse_switch:
        return gradio.Checkbox(info=flag_of(name), **shown | {"label": one.label})
    return gradio.Textbox(info=one.help if name in ADVANCED else _SHORT_HELP[name], max_lines=1, **shown)


def _lay_out_form(hub_only: bool) -> dict[str, Any]:
    with gradio.Row():
        controls = {name: _control(name) for name in ("adapter", "base")}
    with gradio.Row():
        kinds = [HUB] if hub_only else [FOLDER, HUB]
        controls["kind"] = gradio.Radio(kinds, value=kinds[0], label="Write to", visible=not hub_only, elem_id="kind")
        target = "owner/name" if hub_only else "A new folder, or owner/name"
        controls["destination"] = gradio.Textbox(label="Destination", info=target, max_lines=1, elem_id="destination")
    with gradio.Row():
        note = "Used for this merge alone" if hub_only else "Empty: this machine's login"
        controls["token"] = gradio.Textbox(label="Hub token", type="password", info=note, elem_id="token")
        controls["scale"] = _control("scale")
    with gradio.Row():
        controls |= {name: _control(name) for name in ("public", "overwrite")}
    with gradio.Accordion("Advanced", open=False, elem_id="advanced"):
        controls |= {name: _control(name) for name in ADVANCED}
    return controls


async def _watch(job: Job) -> AsyncIterator[str]:
    while not job.done:
        yield job.as_html()
        await asyncio.sleep(0.25)
    yield job.as_html()


def build_page(jobs: Jobs) -> Any:
    """Each handler's last input is the tab's name. An API client has none, and its session stands in."""

    async def run(request: gradio.Request, values: tuple[Any, ...], preview: bool) -> AsyncIterator[str]:
        given = dict(zip(_INPUTS, values[:-1], strict=True))
        form = Form(given.pop("token"), given["kind"], given["destination"], given)
        try:
            job = jobs.start(values[-1] or request.session_hash, form, preview)
        except MaterializeError as error:
            yield form.hide_token(failure_html(error, Watched()))
            return
        async for page in _watch(job):
            yield page

    async def preview(request: gradio.Request, *values: Any) -> AsyncIterator[str]:
        async for page in run(request, values, preview=True):
            yield page

    async def merge(request: gradio.Request, *values: Any) -> AsyncIterator[str]:
        async for page in run(request, values, preview=False):
            yield page

    def cancel(request: gradio.Request, tab: str) -> None:
        if job := jobs.of(tab or request.session_hash):
            job.cancel()

    def fill_again(tab: str) -> Any:
        return [job.values[name] for name in _INPUTS[1:]] if (job := jobs.of(tab)) else gradio.skip()

    async def show_again(tab: str) -> AsyncIterator[str]:
        if not (job := jobs.of(tab)):
            yield ""
            return
        async for page in _watch(job):
            yield page

    with gradio.Blocks(title="materialize", analytics_enabled=False, fill_width=True) as page:
        gradio.Markdown("**materialize** merges a PEFT adapter into its base model.")
        with gradio.Row():
            with gradio.Column(min_width=320):
                controls = _lay_out_form(jobs.hub_only)
            with gradio.Column(min_width=320, elem_id="outcome"):
                with gradio.Row():
                    buttons = {
                        name: gradio.Button(name.capitalize(), elem_id=name, variant=variant, min_width=80)
                        for name, variant in (("preview", "secondary"), ("merge", "primary"), ("cancel", "stop"))
                    }
                status = gradio.HTML(elem_id="status")
        tab = gradio.Textbox("", visible=False)
        fields = [controls[name] for name in _INPUTS]
        # `jobs` does the queueing, since Gradio's queue neither says that a job waits nor lets Cancel reach it.
        at_once = {"show_progress": "hidden", "concurrency_limit": None}
        buttons["preview"].click(preview, [*fields, tab], status, js=_WITH_TAB_IN_VIEW, **at_once)
        buttons["merge"].click(merge, [*fields, tab], status, js=_WITH_TAB_IN_VIEW, **at_once)
        buttons["cancel"].click(cancel, tab, js=_WITH_TAB, queue=False)
        page.load(fill_again, tab, fields[1:], js=_WITH_TAB, api_visibility="undocumented", **at_once)
        page.load(show_again, tab, status, js=_WITH_TAB, api_visibility="undocumented", **at_once)
    return page
