"""The Gradio page: its layout, and what its buttons do."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from typing import Any, get_args

import gradio

from peft_materialize.common.options.declaration import flag_of
from peft_materialize.common.options.parsers import OneOf, parse_switch

from .browser import WITH_SAVED_FORM, WITH_TAB, WITH_TAB_IN_VIEW, save_form
from .form import ADVANCED, FIELDS, FOLDER, HUB, Form, shown_default
from .jobs import Button, Job, Jobs

# API clients pass these by position, so new ones go at the end.
_INPUTS = ("token", "base", "adapter", "kind", "destination", "scale", "public", "overwrite", *ADVANCED)
_SAVED = [name for name in _INPUTS if name != "token"]
_SHORT_HELP = {
    "adapter": "A checkpoint's folder or Hub id",
    "base": "Empty: the one that the adapter names",
    "scale": "1 is the model as trained, and 0 the base",
}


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
    with gradio.Accordion("Advanced", open=False, elem_id="advanced") as controls["advanced"]:
        controls |= {name: _control(name) for name in ADVANCED}
    return controls


async def _watch(current: Callable[[], Job | None]) -> AsyncIterator[str]:
    while (job := current()) and not job.done:
        yield job.as_html()
        await asyncio.sleep(0.25)
    yield job.as_html() if job else ""


def _handler(jobs: Jobs, button: Button) -> Callable[..., AsyncIterator[str]]:
    async def press(request: gradio.Request, *values: Any) -> AsyncIterator[str]:
        given, tab = dict(zip(_INPUTS, values[:-1], strict=True)), values[-1]
        form = Form(given.pop("token"), given["kind"], given["destination"], given)
        job = jobs.press(tab or request.session_hash, form, button)
        # All presses of a tab write to one place, so all show its latest job. An API call gets its own.
        async for page in _watch(lambda: jobs.of(tab) if tab else job):
            yield page

    return press


def _restored(saved: str, controls: dict[str, Any]) -> dict[Any, Any]:
    """The form as it was before a reload. Advanced opens if a value in it is in force."""
    values = {name: value for name, value in json.loads(saved).items() if name in _SAVED}
    if not controls["kind"].visible:  # the server may have been started again, with --hub-only
        values.pop("kind", None)
    is_open = any(values[name] != shown_default(FIELDS[name]) for name in ADVANCED if name in values)
    fields = {controls[name]: value for name, value in values.items()}
    return fields | {controls["advanced"]: gradio.Accordion(open=True) if is_open else gradio.skip()}


def build_page(jobs: Jobs) -> Any:
    """Each handler's last input is the tab's name. An API client has none, and its session stands in."""

    def cancel(request: gradio.Request, tab: str) -> None:
        if job := jobs.of(tab or request.session_hash):
            job.cancel()

    def fill_again(saved: str) -> dict[Any, Any]:
        return _restored(saved, controls)

    async def show_again(tab: str) -> AsyncIterator[str]:
        async for page in _watch(lambda: jobs.of(tab)):
            yield page

    with gradio.Blocks(title="materialize", analytics_enabled=False, fill_width=True) as page:
        gradio.Markdown("**materialize** merges a PEFT adapter into its base model.")
        with gradio.Row():
            with gradio.Column(min_width=320):
                controls = _lay_out_form(jobs.hub_only)
            with gradio.Column(min_width=320, elem_id="outcome"):
                with gradio.Row():
                    buttons = {
                        name: gradio.Button(name, elem_id=name.lower(), variant=variant, min_width=80)
                        for name, variant in (("Preview", "secondary"), ("Merge", "primary"), ("Cancel", "stop"))
                    }
                status = gradio.HTML(elem_id="status")
                buttons["Accept"] = gradio.Button("Accept what is wrong, and run this job again", elem_id="accept")
        tab, saved_form = gradio.Textbox("", visible=False), gradio.Textbox("{}", visible=False)
        inputs, saved = [*(controls[name] for name in _INPUTS), tab], [controls[name] for name in _SAVED]
        # `jobs` does the queueing, since Gradio's queue neither says that a job waits nor lets Cancel reach it.
        at_once = {"show_progress": "hidden", "concurrency_limit": None}
        for button in get_args(Button):
            each_press = {"api_name": button.lower(), "trigger_mode": "multiple", **at_once}
            buttons[button].click(_handler(jobs, button), inputs, status, js=WITH_TAB_IN_VIEW, **each_press)
        buttons["Cancel"].click(cancel, tab, js=WITH_TAB, queue=False)
        unlisted = {"api_visibility": "undocumented", **at_once}
        changes = [field.change for field in saved]
        gradio.on(changes, None, saved, js=save_form(_SAVED), trigger_mode="multiple", **unlisted)
        page.load(fill_again, saved_form, [*saved, controls["advanced"]], js=WITH_SAVED_FORM, **unlisted)
        page.load(show_again, tab, status, js=WITH_TAB, **unlisted)
    return page
