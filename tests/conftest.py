"""Fixtures import torch when they are used, so that tests of scheduling and statistics run without it."""

import gc
import os
import shutil
import sys
from collections import Counter

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("USE_HUB_KERNELS", "0")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


import pytest

sys.modules["kernels"] = None  # with this optional package, bitsandbytes asks the Hub for code when it is imported


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in its own hook
def pytest_collection_modifyitems(items):
    """One process runs a whole file, so that a module's fixtures are made once, unless its tests name other groups.

    The files with the most slow tests go first, so that none is left running alone at the end.
    """
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{item.path.stem}"))
    items.sort(key=lambda item: (item.path.parent.name != "vllm_serving", -slow[item.path], item.path))


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Each logit check collects garbage. Walking all that the libraries have imported would double the tests' time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Each test has a cache of its own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("MATERIALIZE_CACHE", str(folder))
    monkeypatch.delenv("MATERIALIZE_CACHE_MAX_SIZE", raising=False)
    return folder


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    """bases(family) is a folder that tests share, and must not change."""
    import torch
    from support.tiny_models import save_base

    saved = {}

    def base(family, dtype=torch.bfloat16, **overrides):
        key = repr((family, dtype, overrides))
        if key not in saved:
            saved[key] = save_base(family, tmp_path_factory.mktemp(family), dtype, **overrides)
        return saved[key]

    return base


@pytest.fixture
def case(bases, tmp_path):
    """case(family) is a private copy of a base, with room for an adapter and an output."""
    from support.cases import Case

    def make(family="llama", **overrides):
        shutil.copytree(bases(family, **overrides), tmp_path / "base")
        return Case(family, tmp_path)

    return make


@pytest.fixture
def trained(case):
    """A llama with a plain LoRA."""
    return case().train()


@pytest.fixture
def warm(trained):
    """The same, with its layout remembered, so that subprocesses need not import transformers."""
    from peft_materialize import merged

    merged(trained.base, trained.adapter)
    return trained


@pytest.fixture
def command(capfd):
    """Run the command line in this process. Returns its exit code, stdout and stderr."""
    from peft_materialize.cli.main import main

    def run(*arguments):
        capfd.readouterr()
        return main(list(map(str, arguments))), *capfd.readouterr()

    return run


@pytest.fixture
def hub(warm, tmp_path_factory):
    """A loopback Hub that holds the base and the adapter. `hub.env` points a new process at it."""
    from support.cases import edit_json
    from support.hub_server import TOKEN, Hub

    server = Hub()
    (warm.base / "README.md").write_text("---\nlicense: apache-2.0\n---\nThe base's card.\n")
    edit_json(warm.adapter_config, base_model_name_or_path="org/base")
    server.add("org/base", warm.base), server.add("org/adapter", warm.adapter)
    server.home = tmp_path_factory.mktemp("hub-home")
    server.env = dict(
        HF_ENDPOINT=server.url, HF_HOME=str(server.home), HF_HUB_CACHE=str(server.home / "hub"), HF_TOKEN=TOKEN,
        HF_HUB_DISABLE_XET="1", HF_HUB_OFFLINE="0", HF_HUB_DISABLE_TELEMETRY="1",
    )  # fmt: skip
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def browser(tmp_path_factory):
    """Headless Chromium, which can reach loopback alone."""
    from support.cases import need

    chromium, driver = (need(shutil.which(name), name) for name in ("chromium", "chromedriver"))
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = [
        "headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking", "disable-sync",
        "disable-component-update", "window-size=1200,1250", f"user-data-dir={tmp_path_factory.mktemp('chromium')}",
        "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]  # fmt: skip
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        yield session
