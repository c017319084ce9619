"""The Gradio page: its layout, and what its buttons do."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from typing import Any, get_args

import gradio

from peft_materialize.common.files.digests import digest_of
from peft_materialize.common.options.declaration import flag_of
from peft_materialize.common.options.parsers import OneOf, parse_switch

from .browser import NEW_VALUE, WITH_SAVED_FORM, WITH_TAB, WITH_TAB_IN_VIEW, save_form
from .form import ADVANCED, FIELDS, FOLDER, HUB, Form, shown_default
from .jobs import Button, Jobs

# API clients pass these by position, so new ones go at the end.
_INPUTS = ("token", "base", "adapter", "kind", "destination", "scale", "public", "overwrite", *ADVANCED)
_SAVED = [name for name in _INPUTS if name != "token"]
_POLL_SECONDS = 0.25
# `Jobs` does the queueing, since Gradio's queue neither says that a job waits nor lets Cancel reach it.
_AT_ONCE = {"show_progress": "hidden", "concurrency_limit": None}
_UNLISTED = {"api_visibility": "undocumented", **_AT_ONCE}
_SHORT_HELP = {
    "adapter": "A checkpoint's folder or Hub id",
    "base": "Empty: the one that the adapter names",
    "scale": "1 is the model as trained, and 0 the base",
}


def _control(name: str) -> Any:
    """Create the control for an option. It shows the option's flag, since hints name flags."""
    option = FIELDS[name]
    common = {"value": shown_default(option), "label": f"{option.label} ({flag_of(name)})", "elem_id": name}
    if isinstance(option.parse, OneOf):
        left_out = [("left out", "")] if option.default is None else []
        return gradio.Dropdown([*left_out, *option.parse.choices], info=option.help, filterable=False, **common)
    if option.parse is parse_switch:
        return gradio.Checkbox(info=flag_of(name), **common | {"label": option.label})
    return gradio.Textbox(info=option.help if name in ADVANCED else _SHORT_HELP[name], max_lines=1, **common)


def _lay_out_form(hub_only: bool) -> dict[str, Any]:
    """Create the form's controls, and return them by name."""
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


def _lay_out_outcome() -> tuple[dict[str, Any], Any]:
    """Create the buttons and the status area below them, and return both."""
    with gradio.Row():
        buttons = {
            name: gradio.Button(name, elem_id=name.lower(), variant=variant, min_width=80)
            for name, variant in (("Preview", "secondary"), ("Merge", "primary"), ("Cancel", "stop"))
        }
    status = gradio.HTML(elem_id="status")
    buttons["Accept"] = gradio.Button("Accept what is wrong, and run this job again", elem_id="accept")
    return buttons, status


def _press_handler(jobs: Jobs, button: Button) -> Callable[..., AsyncIterator[Any]]:
    """Return the handler of a button. Its inputs are `_INPUTS` and the tab's name, which an API client lacks."""

    async def press(request: gradio.Request, *values: Any) -> AsyncIterator[Any]:
        *fields, tab = values
        given = dict(zip(_INPUTS, fields, strict=True))
        form = Form(given.pop("token"), given["kind"], given["destination"], given)
        job = jobs.press(tab or request.session_hash, form, button)
        if tab:  # a browser polls for the status
            yield gradio.skip()
            return
        while not job.done:
            yield job.as_html()
            await asyncio.sleep(_POLL_SECONDS)
        yield job.as_html()

    return press


def _poll_status(jobs: Jobs, page: Any, tab: Any, status: Any) -> Any:
    """Keep `status` showing the tab's latest job. Return a hidden field whose change starts the polling again.

    Streaming the status would hold one connection for each tab. A browser opens only six to a server, so with six tabs
    waiting, no request could get through, not even Cancel.
    """
    timer = gradio.Timer(_POLL_SECONDS, active=False)
    wake_up = gradio.Textbox("", visible=False)
    shown_digest = gradio.Textbox("", visible=False)

    async def poll(shown: str, tab_name: str) -> tuple[Any, str, Any]:
        job = jobs.latest(tab_name)
        is_running = job is not None and not job.done  # read first, so that the last poll has the outcome
        html = job.as_html() if job else ""
        digest = digest_of(html)
        return gradio.skip() if digest == shown else html, digest, gradio.Timer(active=is_running)

    # With "always_last", only one poll is in flight, so an old answer cannot arrive after a newer one.
    gradio.on(
        [page.load, wake_up.change, timer.tick], poll, [shown_digest, tab], [status, shown_digest, timer],
        js=WITH_TAB, queue=False, trigger_mode="always_last", **_UNLISTED,
    )  # fmt: skip
    return wake_up


def _keep_form_across_reloads(page: Any, controls: dict[str, Any]) -> None:
    """Save the form, without its token, in the browser on each change, and fill it in again when the page loads."""
    fields = [controls[name] for name in _SAVED]
    saved_form = gradio.Textbox("{}", visible=False)

    def fill_again(saved: str) -> dict[Any, Any]:
        values = {name: value for name, value in json.loads(saved).items() if name in _SAVED}
        if not controls["kind"].visible:  # the server may have been started again, with --hub-only
            values.pop("kind", None)
        updates = {controls[name]: value for name, value in values.items()}
        # "Advanced" opens if it holds a value that is not the default, so that none is in force unseen.
        is_open = any(values[name] != shown_default(FIELDS[name]) for name in ADVANCED if name in values)
        updates[controls["advanced"]] = gradio.Accordion(open=True) if is_open else gradio.skip()
        return updates

    changes = [field.change for field in fields]
    gradio.on(changes, None, fields, js=save_form(_SAVED), trigger_mode="multiple", **_UNLISTED)
    page.load(fill_again, saved_form, [*fields, controls["advanced"]], js=WITH_SAVED_FORM, **_UNLISTED)


def build_page(jobs: Jobs) -> Any:
    """Return the page as Gradio's `Blocks`, with its buttons connected to `jobs`."""

    def cancel(request: gradio.Request, tab: str) -> None:
        job = jobs.latest(tab or request.session_hash)
        if job:
            job.cancel()

    with gradio.Blocks(title="materialize", analytics_enabled=False, fill_width=True) as page:
        gradio.Markdown("**materialize** merges a PEFT adapter into its base model.")
        with gradio.Row():
            with gradio.Column(min_width=320):
                controls = _lay_out_form(jobs.hub_only)
            with gradio.Column(min_width=320, elem_id="outcome"):
                buttons, status = _lay_out_outcome()
        tab = gradio.Textbox("", visible=False)  # a script puts the tab's name in its place
        wake_up = _poll_status(jobs, page, tab, status)
        inputs = [*(controls[name] for name in _INPUTS), tab]
        for button in get_args(Button):
            pressed = buttons[button].click(
                _press_handler(jobs, button), inputs, status,
                js=WITH_TAB_IN_VIEW, api_name=button.lower(), trigger_mode="multiple", **_AT_ONCE,
            )  # fmt: skip
            pressed.then(None, None, wake_up, js=NEW_VALUE, **_UNLISTED)
        buttons["Cancel"].click(cancel, tab, js=WITH_TAB, queue=False)
        _keep_form_across_reloads(page, controls)
    return page
