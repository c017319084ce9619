"""Accepting a finding, with no browser."""

import pytest
from support.cases import edit_tensors
from support.runs import until

from peft_materialize.web.form import FOLDER, Form
from peft_materialize.web.jobs import Jobs


@pytest.fixture
def press(trained):
    """press(button) gives the outcome, for an adapter that changes nothing."""
    edit_tensors(trained.adapter_file, lambda tensors: {name: 0 * tensor for name, tensor in tensors.items()})
    jobs = Jobs(hub_only=False)

    def outcome(button, tab="one", **values):
        inputs = {"base": str(trained.base), "adapter": str(trained.adapter)}
        job = jobs.press(tab, Form("", FOLDER, str(trained.output), inputs | values), button)
        until(lambda: job.done)
        return job.as_html()

    yield outcome
    jobs.stop()


@pytest.mark.parametrize("other", [{"scale": "0.5"}, {"overwrite": True}, {"tab": "two"}])
def test_accept_is_only_for_the_job_that_was_refused(press, trained, other):
    assert "[changes-nothing]" in press("Merge")
    assert "nothing was accepted" in press("Accept", **other)
    assert not trained.output.exists()


def test_the_next_merge_must_accept_again(press):
    press("Merge")
    assert "Done:" in press("Accept")
    assert "Not merged:" in press("Merge")
