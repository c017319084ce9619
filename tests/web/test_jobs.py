"""Accepting a finding, with no browser."""

import pytest
from support.cases import edit_json
from support.runs import until

from peft_materialize.web.form import FOLDER, Form
from peft_materialize.web.jobs import Jobs


@pytest.fixture
def press(trained):
    """press(button) gives the outcome, for an adapter that a preview refuses too."""
    edit_json(trained.adapter_config, use_mora=True)
    jobs = Jobs(hub_only=False)

    def outcome(button, tab="one", destination=str(trained.output), **values):
        inputs = {"base": str(trained.base), "adapter": str(trained.adapter)}
        job = jobs.press(tab, Form("", FOLDER, destination, inputs | values), button)
        until(lambda: job.done)
        return job.as_html()

    yield outcome
    jobs.stop()


@pytest.mark.parametrize("other", [{"scale": "0.5"}, {"overwrite": True}, {"tab": "two"}])
def test_accept_is_only_for_the_job_that_was_refused(press, trained, other):
    assert "[unknown-variant]" in press("Merge")
    assert "nothing was accepted" in press("Accept", **other)
    assert not trained.output.exists()


def test_an_accepted_preview_carries_over_to_the_merge_of_that_model(press, trained):
    press("Preview", destination="")
    assert "Preview:" in press("Accept", destination="")
    assert "the destination is missing" in press("Merge", destination="")
    assert "Wrong, accepted:" in press("Merge")
    assert trained.output.exists()


def test_it_does_not_carry_over_to_another_model(press):
    press("Preview")
    press("Accept")
    assert "Not merged:" in press("Merge", scale="0.5")


def test_a_second_accept_shows_the_result_of_the_first(press):
    press("Merge")
    assert press("Accept") == press("Accept")


def test_the_next_merge_must_accept_again(press):
    press("Merge")
    assert "Done:" in press("Accept")
    assert "Not merged:" in press("Merge")
