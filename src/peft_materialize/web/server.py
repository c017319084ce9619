"""Serving the page."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

from peft_materialize.common.errors import EnvironmentFailure, MaterializeError, require
from peft_materialize.common.options.places import is_loopback


def serve(host: str, port: int, hub_only: bool, announce: Callable[[str, str], None]) -> None:
    """Runs until it is interrupted. Running jobs are then cancelled, and clean up."""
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
    theme = gradio.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])  # no fonts are fetched
    theme.set(block_info_text_color="*neutral_600", block_info_text_color_dark="*neutral_300")  # legible help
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
