"""Serving the page."""

import ipaddress
import os
from collections.abc import Callable

from ..errors import EnvironmentFailure, MaterializeError, require


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def serve(host: str, port: int, hub_only: bool, announce: Callable[[str, str], None]) -> None:
    """Runs until it is interrupted."""
    if port > 65535:
        raise MaterializeError(f"--port: {port} is not valid", "give a number up to 65535")
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    gradio = require("gradio", "web")
    from .page import build_page

    hub_only = hub_only or not is_loopback(host)
    page = build_page(hub_only)
    theme = gradio.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])  # no fonts are fetched
    address = f"[{host}]" if ":" in host and "[" not in host else host
    try:
        page.launch(
            server_name=address, server_port=port, share=False, ssr_mode=False, mcp_server=False, quiet=True,
            enable_monitoring=False, footer_links=[], theme=theme, prevent_thread_lock=True, max_file_size=1,
        )  # fmt: skip
    except OSError as error:
        raise EnvironmentFailure(f"cannot listen on {address}:{port}", "choose another --port or --host") from error
    announce(f"http://{address}:{port}/", "serving Hub ids only" if hub_only else "serving local folders and Hub ids")
    page.block_thread()
