"""What the fields mean, with no browser."""

import shlex

import pytest
from support.hub_server import TOKEN

from peft_materialize import MaterializeError
from peft_materialize.common.progress import Progress
from peft_materialize.merge.pipeline import run_recipe
from peft_materialize.web.form import FOLDER, HUB, Form
from peft_materialize.web.hints import hint_for_page


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def to_folder(destination, token="", **values):
    return Form(token, FOLDER, destination, {"adapter": "org/adapter"} | values)


@pytest.mark.parametrize(
    "destination",
    ["me/merged", "me/merged/", " me/merged// ", "https://huggingface.co/me/merged", "hf.co/me/merged/tree/main",
     "http://127.0.0.1:8000/me/merged?x=1", "huggingface.co/me/merged", "hf://me/merged", "HTTPS://hf.co/me/merged/"],
)  # fmt: skip
@pytest.mark.parametrize("folder_exists", [False, True])
def test_a_repo_given_as_a_folder_gets_a_question(tmp_path, destination, folder_exists):
    if folder_exists:
        (tmp_path / "me").mkdir()
    with pytest.raises(MaterializeError, match="a Hub repo, or a folder") as caught:
        to_folder(destination).recipe(hub_only=False, preview=False)
    assert "me/merged" in caught.value.hint


@pytest.mark.parametrize(
    "destination", ["merged", "merged/", "./me/merged/", "./runs/merged", "runs/b/c", "a/b/c", "hf.copy"]
)
def test_a_folder_gets_none(tmp_path, destination):
    (tmp_path / "runs").mkdir()
    assert to_folder(destination).recipe(hub_only=False, preview=False).output == tmp_path / destination


@pytest.mark.parametrize("destination", ["out", "s3://bucket/out"])
def test_a_public_page_takes_no_folder_whatever_the_request_says(destination):
    with pytest.raises(MaterializeError, match="only to the Hub"):
        to_folder(destination, TOKEN).recipe(hub_only=True, preview=False)


@pytest.mark.parametrize(
    "destination, adapter", [("", "memory://bucket/run"), ("", "file:///run"), ("memory://bucket/out", "org/adapter")]
)
def test_a_public_page_opens_no_url(destination, adapter):
    recipe = Form(TOKEN, HUB, destination, {"adapter": adapter}).recipe(hub_only=True, preview=True)
    with pytest.raises(MaterializeError, match=r"is not a (valid )?Hub id"):
        run_recipe(recipe, Progress())


def test_a_request_sets_no_option_that_has_no_field():
    values = {"adapter": "org/adapter", "trust_remote_code": True, "accept": "applied-twice", "output": "out"}
    recipe = Form("", HUB, "", values).recipe(hub_only=True, preview=True)
    assert (recipe.token, recipe.trust_remote_code, recipe.accept, recipe.output) == (False, False, (), None)


def test_the_command_has_absolute_paths_and_keeps_hub_ids(tmp_path):
    (tmp_path / "my run").mkdir()
    form = to_folder("out", base="org/base", adapter="my run")
    assert shlex.split(form.command(form.recipe(hub_only=False, preview=False))) == [
        "materialize", "--base", "org/base", "--adapter", f"{tmp_path}/my run", "--output", f"{tmp_path}/out",
    ]  # fmt: skip


def test_a_public_pages_command_tells_nothing_of_the_servers_folders(tmp_path):
    (tmp_path / "org" / "adapter").mkdir(parents=True)
    form = Form("", HUB, "", {"adapter": "org/adapter"})
    assert form.command(form.recipe(hub_only=True, preview=True)) == "materialize --adapter org/adapter --dry-run"


@pytest.mark.parametrize("token, shown", [("test", "a test"), ("notice", "a notice"), (TOKEN, "a ***")])
def test_only_what_could_be_a_token_is_masked(token, shown):
    assert to_folder("out", token).hide_token(f"a {token}") == shown


def test_a_decimal_comma_is_named():
    with pytest.raises(MaterializeError, match="a point and no comma"):
        to_folder("out", scale="0,5").recipe(hub_only=False, preview=False)


@pytest.mark.parametrize(
    "hint, token, expected",
    [
        ("wait, or set HF_TOKEN", "", 'wait, or fill in "Hub token".'),
        ("wait, or set HF_TOKEN", TOKEN, "wait, or use another Hub token."),
        ("use --dtype float32", "", 'use --dtype float32. Here, --dtype is the field "Dtype", under Advanced.'),
        ("pass --lora-alpha", "", "pass --lora-alpha. Only the command line has --lora-alpha."),
        ("remove /hub/models--org--base", "", "remove /hub/models--org--base."),
    ],
)
def test_a_hint_fits_the_page(hint, token, expected):
    assert hint_for_page(hint, to_folder("out", token)) == expected
