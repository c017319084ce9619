"""The page, in Chromium."""

import os
import socket
import subprocess
import threading

import pytest
from support.cases import PROGRAM
from support.hub_server import READER, TOKEN
from support.runs import until

from peft_materialize import MaterializeError, verify
from peft_materialize.web.form import FOLDER, HUB, Form
from peft_materialize.web.server import is_loopback


class Page:
    def __init__(self, browser, folder):
        self.browser, self.folder = browser, folder

    def find(self, selector):
        return until(lambda: self.browser.find_elements("css selector", selector))[0]

    def status(self):
        """In one step, since the page replaces its elements as it updates."""
        return self.browser.execute_script("return document.querySelector('#status').innerText")

    def fill(self, **fields):
        for name, text in fields.items():
            field = self.find(f"#{name} input, #{name} textarea")
            field.clear()
            field.send_keys(str(text))

    def press(self, button, awaited):
        self.find(f"#{button}").click()
        try:
            until(lambda: awaited in self.status(), 60)
        finally:
            self.browser.save_screenshot(self.folder / f"{button}-{awaited.split()[0].strip(':.')}.png")
        return self.status()


@pytest.fixture
def serve(browser, hub, tmp_path_factory):
    servers = []

    def start(*flags):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [*PROGRAM, "ui", "--port", str(port), *flags]
        servers.append(subprocess.Popen(command, env=os.environ | hub.env, stdout=subprocess.PIPE, text=True))
        url = servers[0].stdout.readline().strip()
        assert url == f"http://127.0.0.1:{port}/"
        browser.get(url)
        return Page(browser, tmp_path_factory.mktemp("screenshots"))

    yield start
    for server in servers:
        server.terminate()
        server.communicate(timeout=60)


@pytest.mark.slow
def test_a_preview_a_success_and_a_refusal(serve, warm):
    page = serve()
    assert page.find("#token input").get_attribute("type") == "password"
    assert page.find("#scale input, #scale textarea").get_attribute("value") == "1"
    page.fill(base=warm.base, adapter=warm.adapter, destination=warm.output)
    assert "4 of 21 tensors" in page.press("preview", "Preview:") and not warm.output.exists()
    shown = page.press("merge", "Done:")
    assert f"materialize --base {warm.base} --adapter {warm.adapter} --output {warm.output}" in shown
    assert "self_attn.q_proj" in shown and verify(warm.output) and warm.error() < 0.04
    page.fill(base=warm.adapter, adapter=warm.base)
    assert "swapped" in page.press("merge", "Not merged:")


@pytest.mark.slow
def test_hub_only_with_a_cancel_and_the_visitors_token_alone(serve, hub, warm):
    hub.repos["org/base"].gated = True
    page = serve("--hub-only")
    page.fill(token=TOKEN, adapter=warm.adapter, destination="me/merged")
    assert "is not a Hub id" in page.press("merge", "Not merged:")
    resume = threading.Event()
    hub.fault = lambda request: None if not request.startswith("PUT") or resume.wait(60) else 500
    page.fill(adapter="org/adapter")
    page.press("merge", "merging and uploading")
    page.press("cancel", "cancelling")
    resume.set()
    until(lambda: "Cancelled." in page.status())
    assert list(hub.repos["me/merged"].files) == [".gitattributes"]
    shown = page.press("merge", "Done:")
    assert page.find("#status a").get_attribute("href") == f"{hub.url}/me/merged" and TOKEN not in shown
    # The server's own HF_TOKEN could read the gated base, and its files are now in the server's cache.
    for token in (READER, " "):
        hub.log.clear()
        page.fill(token=token)
        page.find("#preview").click()
        until(lambda: hub.requests("org/base/resolve") and "is gated" in page.status())
        assert {sent for _, sent in hub.log} == {token.strip()}


@pytest.mark.parametrize(
    "host, loopback",
    [("127.0.0.1", True), ("::1", True), ("localhost", True), ("0.0.0.0", False), ("", False), ("gpu-7", False)],
)
def test_only_loopback_is_trusted_with_local_paths(host, loopback):
    assert is_loopback(host) is loopback


def test_a_public_page_takes_no_folder_whatever_the_request_says():
    with pytest.raises(MaterializeError, match="only to the Hub"):
        Form(TOKEN, FOLDER, "out", {"adapter": "org/adapter"}).recipe(hub_only=True, preview=False)
    recipe = Form("", HUB, "", {"adapter": "org/adapter", "trust_remote_code": True}).recipe(
        hub_only=True, preview=True
    )
    assert recipe.token is False and recipe.hub_only and not recipe.trust_remote_code
