"""Starts the page's server."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from peft_materialize.common.errors import EnvironmentFailure, MaterializeError, require
from peft_materialize.common.options.places import is_loopback


def serve(host: str, port: int, hub_only: bool, announce: Callable[[str, str], None]) -> None:
    """Serve the page until Ctrl-C, and then cancel the running jobs and wait for them to clean up.

    `announce` is called with the page's URL and a note, once the server listens.
    """
    if port > 65535:
        raise MaterializeError(f"--port: {port} is not valid", "give a number up to 65535")
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    gradio = require("gradio", "web")
    from starlette.middleware import Middleware

    from .browser import CSS
    from .jobs import Jobs
    from .own_user import OwnUserOnly
    from .page import build_page

    hub_only = hub_only or not is_loopback(host)
    if not hub_only:
        os.environ["FORWARDED_ALLOW_IPS"] = ""  # or uvicorn would take a header's word for who the client is
    jobs = Jobs(hub_only)
    page = build_page(jobs)
    theme = _theme(gradio)
    address = f"[{host}]" if ":" in host and "[" not in host else host
    try:
        page.launch(
            server_name=address, server_port=port, share=False, ssr_mode=False, mcp_server=False, quiet=True,
            enable_monitoring=False, footer_links=[], theme=theme, prevent_thread_lock=True, max_file_size=1, css=CSS,
            app_kwargs={"middleware": [] if hub_only else [Middleware(OwnUserOnly)]},
        )  # fmt: skip
    except OSError as error:
        raise EnvironmentFailure(f"cannot listen on {address}:{port}", "choose another --port or --host") from error
    with suppress(KeyboardInterrupt):
        announce(f"http://{address}:{port}/", f"serving {'Hub ids only' if hub_only else 'local folders and Hub ids'}")
        threading.Event().wait()
    jobs.stop()


def _theme(gradio: Any) -> Any:
    """Return Gradio's default theme with no fonts to fetch, and with a contrast of at least 4.5:1 for all text."""
    theme = gradio.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])
    theme.set(block_info_text_color="*neutral_600", block_info_text_color_dark="*neutral_300")
    for variant, colour, hover_colour in (("primary", "#c2410c", "#9a3412"), ("cancel", "#b91c1c", "#991b1b")):
        for mode in ("", "_dark"):
            theme.set(
                **{
                    f"button_{variant}_background_fill{mode}": colour,
                    f"button_{variant}_background_fill_hover{mode}": hover_colour,
                    f"button_{variant}_border_color{mode}": colour,
                }
            )
    return theme
