"""Uploads in this process, as the web page runs them: Cancel, two at once, who can see the repo, and the gate."""

import threading
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub.constants
import pytest
from support.cases import codes, edit_tensors
from support.hub_server import TOKEN, Repo
from support.runs import until

from peft_materialize.common.errors import Cancelled, EnvironmentFailure, MaterializeError
from peft_materialize.common.findings import Refused
from peft_materialize.common.options.recipe import make_recipe
from peft_materialize.common.progress import INTERRUPTED, Progress
from peft_materialize.evaluate.reports.words import summary
from peft_materialize.merge.outputs import hub_requests
from peft_materialize.merge.pipeline import run_recipe

pytestmark = pytest.mark.slow


@pytest.fixture
def gate():
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def push(hub, warm, monkeypatch):
    """push(**options) starts an upload to me/merged, and returns its future and its Progress."""
    file_url = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    settings = dict(
        ENDPOINT=hub.url, HUGGINGFACE_CO_URL_TEMPLATE=file_url, HF_HUB_DISABLE_XET=True, HF_HUB_OFFLINE=False
    )
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    INTERRUPTED.clear()  # an earlier test of the command line may have set it
    pool = ThreadPoolExecutor()

    def start(**options):
        recipe = make_recipe(dict(base=warm.base, adapter=warm.adapter, push_to="me/merged", token=TOKEN) | options)
        progress = Progress()
        return pool.submit(run_recipe, recipe, progress), progress

    yield start
    pool.shutdown(wait=False)


def add_empty_repo(hub, private):
    hub.repos["me/merged"] = Repo(private=private)
    hub.repos["me/merged"].commit({".gitattributes": b""})


def hang_from(hub, gate, route):
    """The Hub answers nothing from the first such request on. Returns an event that is set at that moment."""
    began = threading.Event()

    def fault(request):
        if route in request or began.is_set():
            began.set()
            gate.wait(120)
            return 400

    hub.fault = fault
    return began


@pytest.mark.parametrize(
    "route, exists",
    [("me/merged/revision", False), ("whoami", False), ("repos/create", False), ("preupload", False),
     ("preupload", True), ("PUT", False)],
)  # fmt: skip
def test_cancel_stops_an_upload_while_the_hub_hangs(push, hub, gate, monkeypatch, route, exists):
    monkeypatch.setattr(hub_requests, "_SECONDS_AFTER_CANCEL", 0.1)
    if exists:
        add_empty_repo(hub, private=True)
    began = hang_from(hub, gate, route)
    job, progress = push()
    assert began.wait(60)
    progress.cancelled.set()
    assert isinstance(job.exception(30), Cancelled)


def test_cancel_does_not_claim_to_have_stopped_a_commit_that_was_sent(push, hub, gate, monkeypatch):
    monkeypatch.setattr(hub_requests, "_SECONDS_AFTER_CANCEL", 0.1)
    began = hang_from(hub, gate, "/commit/")
    job, progress = push()
    assert began.wait(60)
    progress.cancelled.set()
    with pytest.raises(EnvironmentFailure, match="may still appear"):
        job.result(30)


def test_a_repo_that_is_created_just_after_cancel_is_removed(push, hub):
    job, progress = None, None
    hub.fault = lambda request: until(lambda: progress).cancelled.set() if "repos/create" in request else None
    job, progress = push()
    assert isinstance(job.exception(60), Cancelled)
    assert hub.requests("DELETE")
    assert "me/merged" not in hub.repos


def test_the_second_upload_to_a_new_repo_finishes_when_the_first_is_cancelled(push, hub, gate):
    hub.fault = lambda request: None if not request.startswith("PUT") or gate.wait(120) else 500
    first, progress = push()
    until(lambda: hub.requests("PUT"))
    second, _ = push(scale=0.5)
    until(lambda: len(hub.requests("PUT")) == 2)
    progress.cancelled.set()
    assert isinstance(first.exception(60), Cancelled)
    gate.set()
    assert second.result(60).manifest["options"]["scale"] == [0.5]
    assert "merge_manifest.json" in hub.repos["me/merged"].files


def test_a_repo_that_is_removed_after_the_access_check_is_created_again(push, hub):
    add_empty_repo(hub, private=True)

    def fault(request):
        if "revision" in request and hub.requests("preupload") and not hub.requests("create"):
            hub.repos.pop("me/merged", None)

    hub.fault = fault
    assert push()[0].result(60).visibility == "private"
    assert hub.requests("create")


def test_a_repo_that_is_removed_during_the_upload_does_not_blame_the_token(push, hub):
    def fault(request):
        if request.startswith("PUT"):
            del hub.repos["me/merged"]

    hub.fault = fault
    with pytest.raises(EnvironmentFailure, match="was removed during the upload"):
        push()[0].result(60)


@pytest.mark.parametrize("dry_run", [True, False])
@pytest.mark.parametrize(
    "existing, public, word",
    [(None, False, "private"), (None, True, "public"), ("public", False, "public"), ("private", True, "private")],
)
def test_the_summary_says_who_can_see_the_repo(push, hub, existing, public, word, dry_run):
    if existing:
        add_empty_repo(hub, private=existing == "private")
    assert f"in a {word} repo" in summary(push(public=public, dry_run=dry_run)[0].result(60), 1)


def test_a_private_upload_never_goes_into_a_repo_that_was_made_public_meanwhile(push, hub):
    hub.fault = lambda request: add_empty_repo(hub, private=False) if "repos/create" in request else None
    with pytest.raises(MaterializeError, match="was to be private"):
        push()[0].result(60)
    assert not hub.requests("PUT")


@pytest.fixture
def untrained(warm):
    edit_tensors(warm.adapter_file, lambda tensors: {name: 0 * tensor for name, tensor in tensors.items()})


def test_a_wrong_finding_publishes_nothing(push, hub, untrained):
    error = push()[0].exception(60)
    assert isinstance(error, Refused)
    assert [one.code for one in error.findings] == ["changes-nothing"]
    assert "me/merged" not in hub.repos


def test_a_wrong_finding_is_refused_on_a_hit_too(push, hub, untrained):
    assert codes(push(accept="changes-nothing")[0].result(60)) == ["changes-nothing"]
    assert isinstance(push()[0].exception(60), Refused)
    assert push(accept="changes-nothing")[0].result(60).cached
    assert len(hub.repos["me/merged"].commits) == 2


@pytest.mark.parametrize(
    "name, content, words",
    [
        ("config.json", None, "config.json was edited"),
        ("chat_template.jinja", b"{{ 1 }}", "chat_template.jinja was"),
        ("params.json", b"{}", "params.json was added"),
        ("adapter_model.safetensors", b"x", "adapter_model.safetensors was added"),
    ],
)
def test_a_repo_that_was_changed_since_is_no_hit(push, hub, name, content, words):
    push()[0].result(60)
    repo = hub.repos["me/merged"]
    before = dict(repo.files)
    repo.commit(before | {name: content or before[name].replace(b"  ", b"\t ", 1)})  # an edit that keeps the size
    assert words in str(push()[0].exception(60))
    assert not push(overwrite=True)[0].result(60).cached
    assert {*repo.files} == {*before} and repo.files["config.json"] == before["config.json"]


def test_an_edited_card_and_a_users_results_leave_a_repo_a_hit(push, hub):
    push()[0].result(60)
    repo = hub.repos["me/merged"]
    repo.commit(repo.files | {"README.md": b"mine", "results.json": b"{}", "old/model.safetensors": b"x"})
    assert push()[0].result(60).cached


def test_a_tokenizer_alone_in_a_repo_is_not_replaced_unasked(push, hub):
    add_empty_repo(hub, private=True)
    hub.repos["me/merged"].commit({"chat_template.jinja": b"mine"})
    assert "--overwrite" in str(push()[0].exception(60))
    assert hub.repos["me/merged"].files["chat_template.jinja"] == b"mine"
