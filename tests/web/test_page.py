"""The page, in Chromium."""

import http.client
import os
import re
import shlex
import signal
import socket
import subprocess
import threading
import urllib.parse
from contextlib import closing

import pytest
import torch
from support.cases import PROGRAM, cli, edit_json, edit_tensors, read_json
from support.hub_server import READER, TOKEN, Repo
from support.runs import until

from peft_materialize import verify
from peft_materialize.common.files.staging import Staging
from peft_materialize.common.options.places import is_loopback
from peft_materialize.web.form import ADVANCED, FOLDER, HUB

LAPTOP, PHONE = (1366, 650), (390, 700)


def luminance(colour):
    *parts, alpha = map(float, re.findall(r"[\d.]+", colour))
    red, green, blue = (((part / 255 + 0.055) / 1.055) ** 2.4 for part in parts)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue if alpha else 1


class Page:
    def __init__(self, browser, url, server, folder):
        self.browser, self.url, self.server, self.folder = browser, url, server, folder

    def open_tab(self):
        self.browser.switch_to.new_window("tab")
        self.browser.get(self.url)
        return self.browser.current_window_handle

    def reload(self):
        """Waits until the form has been filled again."""
        adapter = self.value("adapter")
        self.browser.refresh()
        until(lambda: self.value("adapter") == adapter, 30)

    def value(self, name):
        return self.field(name).get_attribute("value")

    def contrast(self, selector):
        """Of an element's text against its own background, or against white if it has none, by WCAG's formula."""
        element = self.find(selector)
        assert element.value_of_css_property("background-image") == "none"
        darker, lighter = sorted(
            luminance(element.value_of_css_property(name)) for name in ("color", "background-color")
        )
        return (lighter + 0.05) / (darker + 0.05)

    def double_click(self, button):
        from selenium.webdriver import ActionChains

        ActionChains(self.browser).double_click(self.find(f"#{button}")).perform()

    def resize(self, width, height):
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)

    def find(self, selector):
        return until(lambda: self.browser.find_elements("css selector", selector))[0]

    def field(self, name):
        return self.find(f"#{name} input, #{name} textarea")

    def status(self):
        """In one step, since the page replaces its elements as it updates."""
        return self.browser.execute_script("return document.querySelector('#status')?.innerText ?? ''")

    def share_done(self):
        return self.browser.execute_script("return document.querySelector('#status progress')?.position ?? -1")

    def is_in_view(self, selector):
        script = """const box = document.querySelector(arguments[0]).getBoundingClientRect();
            return box.top >= 0 && box.left >= 0 && box.bottom <= innerHeight && box.right <= innerWidth"""
        return self.browser.execute_script(script, selector)

    def fill(self, **fields):
        for name, text in fields.items():
            self.field(name).send_keys("\ue009a\ue000\ue003", str(text))  # Ctrl-A, Backspace

    def choose(self, kind):
        self.find(f"#kind input[value='{kind}']").click()

    def shows(self, awaited):
        try:
            until(lambda: awaited in self.status(), 90)
        except AssertionError:
            pytest.fail(f"the page shows {self.status()!r}, not {awaited!r}")
        finally:
            self.browser.save_screenshot(self.folder / f"{len(list(self.folder.iterdir())):02}.png")
        return self.status()

    def press(self, button, awaited):
        self.find(f"#{button}").click()
        return self.shows(awaited)


@pytest.fixture
def serve(browser, hub, warm, tmp_path_factory):
    """Starting a server and a browser is costly, so each test walks through several cases."""
    servers = []

    def start(*flags):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command, env = [*PROGRAM, "ui", "--port", str(port), *flags], os.environ | hub.env
        servers.append(subprocess.Popen(command, env=env, cwd=warm.root, stdout=subprocess.PIPE, text=True))
        url = servers[0].stdout.readline().strip()
        assert url == f"http://127.0.0.1:{port}/"
        browser.get(url)
        return Page(browser, url, servers[0], tmp_path_factory.mktemp("screenshots"))

    yield start
    for server in servers:
        server.terminate()
        server.communicate(timeout=60)


@pytest.fixture
def gate():
    """Holds the Hub's answers back until it is set."""
    event = threading.Event()
    yield event
    event.set()


def enlarge(hub, warm):
    """Adds org/large, whose weights fill several of the client's 10 MB chunks and any socket's buffers."""
    edit_tensors(warm.base / "model.safetensors", lambda tensors: tensors | {"extra.weight": torch.ones(16_000_000)})
    hub.add("org/large", warm.base)


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can connect as another user")
def test_the_machines_other_users_are_refused(serve):
    port = urllib.parse.urlsplit(serve().url).port

    def status_for(user, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        os.seteuid(user)
        try:
            connection.sock = socket.socket()
        finally:
            os.seteuid(0)
        with closing(connection):
            connection.sock.connect(("127.0.0.1", port))
            connection.request("GET", "/config", headers=headers)
            return connection.getresponse().status

    forwarded = {"X-Forwarded-For": "10.0.0.1"}
    assert (status_for(0), status_for(0, **forwarded)) == (200, 200)
    assert (status_for(65534), status_for(65534, **forwarded)) == (403, 403)


@pytest.mark.slow
def test_the_form_changes_nothing_silently_and_keeps_its_result_in_view(serve, hub, warm):
    page = serve()
    page.resize(*LAPTOP)
    assert page.field("token").get_attribute("type") == "password" and page.field("scale").get_attribute("value") == "1"
    page.fill(base=warm.base, adapter=warm.adapter, destination="me/merged")
    assert "./me/merged" in page.press("merge", "is me/merged a Hub repo") and not (warm.root / "me").exists()
    page.reload()
    assert page.value("destination") == "me/merged"
    page.shows("is me/merged a Hub repo")
    assert page.contrast("#adapter .info-text") > 4.5
    page.fill(destination=warm.output, scale="")
    page.press("merge", "the scale is empty")
    page.fill(scale="5")
    shown = page.press("preview", "Preview:")
    assert "4 of 21 tensors" in shown and "the scale is 5, as typed" in shown and "--scale 5" in shown
    command = shlex.split(page.find("#status code").text)
    assert command[-1] == "--dry-run" and cli(*command[1:]).returncode == 0 and not warm.output.exists()

    page.fill(scale="1")
    shown = page.press("merge", "Done:")
    assert f"materialize --base {warm.base} --adapter {warm.adapter} --output {warm.output}\n" in shown
    assert "self_attn.q_proj" in shown and verify(warm.output) and warm.error() < 0.04
    assert all(map(page.is_in_view, ["#status .notice", "#status code", "#cancel", "#adapter", "#advanced"]))

    edit_tensors(warm.adapter_file, lambda tensors: {k: v for k, v in tensors.items() if "layers.1." not in k})
    page.fill(destination="./partial")
    assert '"Allow a partial adapter", under Advanced' in page.press("preview", "Not merged:")
    assert page.find("#status code").text.endswith(f"--output {warm.root / 'partial'} --dry-run")
    assert not page.find("#accept").is_displayed()
    page.find("#advanced button").click()
    until(page.field("allow_partial").is_displayed)
    assert {"dtype", "rounding", "allow_partial"} <= {*ADVANCED}
    assert all(f"--{name.replace('_', '-')}" in page.find(f"#advanced #{name}").text for name in ADVANCED)
    page.field("allow_partial").click()
    page.field("dtype").click()
    page.find("[role=option][aria-label=float32]").click()
    page.reload()
    until(page.field("allow_partial").is_displayed, 30)
    page.resize(*PHONE)
    assert "--dtype float32" in page.press("merge", "Done:")
    options = read_json(warm.root / "partial" / "merge_manifest.json")["options"]
    assert options["dtype"] == "float32" and options["allow_partial"]
    assert all(map(page.is_in_view, ["#status .notice", "#status code", "#cancel"]))
    assert page.browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    page.fill(base=warm.adapter, adapter=warm.base)
    assert "swapped" in page.press("merge", "Not merged:") and page.is_in_view("#status .notice")

    page.choose(HUB)
    page.fill(base="", adapter="org/adapter", destination="me/merged", token="hf_unknown")
    assert 'the field "Hub token"' in page.press("preview", "no write access to me/merged")
    assert "hf_unknown" not in page.browser.execute_script("return JSON.stringify(sessionStorage)")

    from gradio_client import Client

    released = ["", str(warm.base), "org/adapter", FOLDER, "./by-api", 0.5, False, False]
    assert "Done:" in Client(page.url, analytics_enabled=False).predict(*released, api_name="/merge")
    assert verify(warm.root / "by-api").manifest["options"]["scale"] == [0.5]
    released = [*released[:4], "./all-by-api", *released[5:], True, "float32", "nearest", "none", ""]
    assert "Done:" in Client(page.url, analytics_enabled=False).predict(*released, api_name="/merge")
    expected = {"dtype": "float32", "rounding": "nearest", "base_quantization": "none", "allow_partial": True}
    assert expected.items() <= verify(warm.root / "all-by-api").manifest["options"].items()


@pytest.mark.slow
def test_a_press_does_what_the_form_shows_and_a_finding_is_accepted_for_one_job(serve, hub, warm, gate):
    page = serve()
    page.resize(*LAPTOP)
    page.choose(HUB)
    page.fill(adapter="org/adapter", destination="me/merged")
    switches = [page.field("public"), page.field("overwrite")]
    for switch in switches:
        switch.click()
    assert "in a public repo" in page.press("preview", "Preview:")
    for switch in switches:
        switch.click()
    page.reload()
    assert not page.field("overwrite").is_selected()

    # A preview that hangs gives way to Merge. A merge that hangs stays, and says so.
    hub.fault = lambda request: None if not re.search("^PUT|org/slow", request) or gate.wait(300) else 500
    page.fill(adapter="org/slow")
    page.press("preview", "looking up org/slow")
    page.fill(adapter="org/adapter")
    page.press("merge", "merging and uploading")
    page.fill(destination="me/other")
    page.press("merge", "Not started:")

    first = page.browser.current_window_handle
    page.browser.execute_script("window.open(location.href)")
    page.browser.switch_to.window(page.browser.window_handles[-1])
    until(lambda: page.value("destination") == "me/other", 30)
    page.find("#cancel").click()
    assert "Not started:" not in page.press("preview", "Preview:")
    page.browser.switch_to.window(first)
    gate.set()
    shown = page.shows("Done:")
    assert "Not started:" in shown
    assert "in a private repo" in shown
    assert hub.repos["me/merged"].private
    assert "me/other" not in hub.repos

    edit_tensors(warm.adapter_file, lambda tensors: {name: 0 * tensor for name, tensor in tensors.items()})
    page.choose(FOLDER)
    page.fill(adapter=warm.adapter, destination=warm.output)
    assert "[changes-nothing]" in page.press("merge", "Wrong:")
    assert page.is_in_view("#accept")
    assert not warm.output.exists()
    assert "--accept changes-nothing" in page.press("accept", "Wrong, accepted:")
    assert warm.output.exists()
    page.reload()
    page.shows("Wrong, accepted:")
    assert not page.find("#accept").is_displayed()
    page.press("merge", "Not merged:")


@pytest.mark.slow
def test_jobs_wait_their_turn_outlast_a_reload_and_end_with_the_server(serve, hub, warm, gate):
    hub.fault = lambda request: None if not request.startswith("PUT") or gate.wait(300) else 500
    page = serve()
    tabs = [page.browser.current_window_handle]
    for name in ("first", "second", "third"):
        page.choose(HUB)
        page.fill(adapter="org/adapter", destination=f"me/{name}")
        page.press("merge", "waiting for other merges" if name == "third" else "merging and uploading")
        if name != "third":
            until(lambda name=name: f"me/{name}" in hub.repos)
            tabs.append(page.open_tab())
    page.press("cancel", "Cancelled.")

    page.browser.switch_to.window(tabs[1])
    page.browser.refresh()
    page.shows("merging and uploading")
    assert "me/second was removed again" in page.press("cancel", "Cancelled.")
    page.browser.switch_to.window(tabs[0])
    page.browser.refresh()
    page.shows("merging and uploading")
    until(lambda: page.field("destination").get_attribute("value") == "me/first")
    gate.set()
    page.shows("Done:")
    assert sorted(hub.repos) == ["me/first", "org/adapter", "org/base"] and len(hub.repos["me/first"].commits) == 2

    page.choose(FOLDER)
    page.fill(base=warm.base, destination=warm.output)
    # An earlier builder keeps this merge waiting, with its own hidden folder made.
    with Staging(warm.output) as earlier:
        page.press("merge", "waiting for another process")
        assert len(list(warm.root.glob(".materialize-*"))) == 2
        page.server.send_signal(signal.SIGINT)
        assert page.server.wait(60) == 0
        assert list(warm.root.glob(".materialize-*")) == [earlier.path] and not warm.output.exists()


@pytest.mark.slow
def test_hub_only_with_true_progress_a_prompt_cancel_and_the_visitors_token_alone(serve, hub, warm, gate):
    hub.repos["org/base"].gated = True
    page = serve("--hub-only")
    page.fill(token=TOKEN, adapter=warm.adapter, destination="me/merged")
    assert "is not a Hub id" in page.press("merge", "Not merged:")

    # Each transfer stalls halfway, and stays stalled while Cancel takes effect.
    enlarge(hub, warm)
    hub.repos["org/heavy"] = Repo()
    hub.repos["org/heavy"].commit(hub.repos["org/adapter"].files | {warm.adapter_file.name: bytes(64_000_000)})
    hub.halfway = lambda request: gate.wait(300) if "heavy" in request or request.startswith("PUT") else None
    for base, adapter, stage in (
        ("", "org/heavy", "downloading adapter_model"),
        ("org/large", "org/adapter", "uploading"),
    ):
        page.fill(base=base, adapter=adapter)
        page.press("merge", stage)
        until(lambda: page.share_done() > 0.4)
        assert page.share_done() < 0.9
        page.press("cancel", "Cancelled.")
        assert "me/merged" not in hub.repos
    gate.set()

    page.fill(base="")
    shown = page.press("merge", "Done:")
    assert page.find("#status a").get_attribute("href") == f"{hub.url}/me/merged" and TOKEN not in shown
    # The server's own HF_TOKEN could read the gated base, and its files are now in the server's cache.
    page.fill(destination="")
    for token in (READER, " "):
        hub.log.clear()
        page.fill(token=token)
        page.find("#preview").click()
        until(lambda: hub.requests("org/base/resolve") and "is gated" in page.status())
        assert {sent for _, sent in hub.log} == {token.strip()}
    # Nor does that cache stand in when the Hub is down.
    hub.fault = lambda request: 503
    page.fill(token=TOKEN, adapter=f"org/adapter@{hub.repos['org/adapter'].head}")
    page.press("preview", "the Hub answered HTTP 503 for org/adapter")


@pytest.mark.slow
def test_it_asks_before_it_guesses_and_one_acceptance_or_double_click_gives_one_model(serve, hub, warm):
    page = serve()
    (warm.root / "me").mkdir()
    page.fill(base=warm.base, adapter=warm.adapter, destination="me/second")
    page.press("merge", "is me/second a Hub repo, or a folder")
    assert not (warm.root / "me/second").exists()

    hub.repos["me/second"] = Repo(private=False)
    hub.repos["me/second"].commit({})
    page.choose(HUB)
    page.press("merge", "me/second already exists, and is public")
    assert len(hub.repos["me/second"].commits) == 1 and not hub.requests("^PUT")
    page.field("public").click()
    page.double_click("merge")
    shown = page.shows("Done:")
    assert "in a public repo" in shown and "Not started" not in shown
    assert len(hub.repos["me/second"].commits) == 2

    edit_json(warm.adapter_config, use_mora=True)
    page.choose(FOLDER)
    page.fill(destination="./first")
    page.press("merge", "[unknown-variant]")
    page.double_click("accept")
    assert "Not started" not in page.shows("Wrong, accepted:")
    page.reload()
    assert "Not merged" not in page.shows("Done: merged")

    page.fill(destination="./second")
    page.press("preview", "Not merged:")
    page.press("accept", "Preview:")
    page.double_click("merge")
    assert "--accept unknown-variant" in page.shows("Done: merged")
    assert (warm.root / "first/merge_manifest.json").exists() and (warm.root / "second/merge_manifest.json").exists()


@pytest.mark.slow
def test_cancel_gets_through_while_seven_tabs_wait(serve, hub, gate):
    hub.fault = lambda request: None if not request.startswith("PUT") or gate.wait(300) else 500
    page = serve()
    for number in range(7):
        if number:
            page.open_tab()
        page.choose(HUB)
        page.fill(adapter="org/adapter", destination=f"me/model-{number}")
        page.press("merge", "merging and uploading" if number < 2 else "waiting for other merges")
    page.press("cancel", "Cancelled.")


@pytest.mark.slow
def test_it_tells_the_truth_about_a_commit_that_is_late_or_loses_a_race(serve, hub, gate):
    hub.fault = lambda request: None if "/commit/" not in request or gate.wait(300) else 500
    page = serve()
    page.choose(HUB)
    page.fill(adapter="org/adapter", destination="me/late")
    page.find("#merge").click()
    until(lambda: hub.requests("me/late/commit"), 90)
    assert "Not merged" not in page.press("cancel", "Outcome unknown:")

    page.fill(destination="me/raced")
    page.find("#merge").click()
    until(lambda: hub.requests("me/raced/commit"), 90)
    hub.repos["me/raced"].commit({"model.safetensors": b"the winner's"})
    gate.set()
    assert "412" not in page.shows("another commit landed in me/raced")
    until(lambda: "model.safetensors" in hub.repos["me/late"].files)


@pytest.mark.slow
def test_the_buttons_are_legible_in_both_themes(serve):
    from selenium.webdriver import ActionChains

    page = serve()
    for theme in ("light", "dark"):
        page.browser.get(f"{page.url}?__theme={theme}")
        page.find("#accept")
        page.browser.execute_script("document.styleSheets[0].insertRule('* { transition: none !important }')")
        for button in ("#preview", "#merge", "#cancel", "#accept"):
            assert page.contrast(button) >= 4.5, (theme, button)
        for button in ("#preview", "#merge", "#cancel"):
            ActionChains(page.browser).move_to_element(page.find(button)).perform()
            assert page.contrast(button) >= 4.5, (theme, button, "under the pointer")


@pytest.mark.parametrize(
    "host, loopback",
    [("127.0.0.1", True), ("::1", True), ("localhost", True), ("0.0.0.0", False), ("", False), ("gpu-7", False)],
)
def test_only_loopback_is_trusted_with_local_paths(host, loopback):
    assert is_loopback(host) is loopback
