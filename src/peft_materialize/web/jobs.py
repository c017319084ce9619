"""The page's jobs. They belong to the server, so that they outlast a reload and can be stopped together."""

import dataclasses
import logging
import threading
import time
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Literal

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.findings import Refused
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.common.progress import Progress
from peft_materialize.merge.outputs.hub_repo import HubRepo
from peft_materialize.merge.pipeline import run_recipe

from .form import FIELDS, Form
from .status import PageProgress, cancelled_html, failure_html, not_started_html, progress_html, result_html

Button = Literal["Preview", "Merge", "Accept"]
_MERGES_AT_ONCE = 2
_PREVIEWS_AT_ONCE = 4
_MOST_UNFINISHED_JOBS = 16
_MOST_FINISHED_JOBS = 100  # that are remembered, for a tab that is reloaded


class Job:
    """The preview or merge that one press of a button asked for. The caller either starts it or refuses it."""

    def __init__(self, form: Form, button: Button, is_preview: bool) -> None:
        self.is_preview = is_preview
        self.ignored_press: Button | None = None  # the latest button that was pressed in vain while this ran
        self._button = button
        self._form_id = form.digest()
        self._model_id = form.model_digest()
        self._accepted_codes = form.accept
        self._refused_codes: tuple[str, ...] = ()
        self._has_published = False
        self._progress = PageProgress()
        self._form: Form | None = None  # kept only while the job runs, since it holds the token
        self._outcome: Future[str] = Future()  # as HTML

    def refuse(self, form: Form, error: MaterializeError) -> None:
        """End the job with an error, without starting it."""
        self._outcome.set_result(form.hide_token(failure_html(error, form, "", self._progress)))

    def start(self, form: Form, recipe: Recipe, pool: ThreadPoolExecutor) -> None:
        """Queue the job in a pool of threads."""
        self._progress.warnings += form.warnings()
        self._accepted_codes = form.accept
        self._form = form
        self._outcome = pool.submit(self._run, form, recipe)
        self._outcome.add_done_callback(self._forget_token)

    def _forget_token(self, _: object) -> None:
        self._form = None

    def _run(self, form: Form, recipe: Recipe) -> str:
        began = time.monotonic()
        command = ""
        try:
            command = form.command(recipe)
            _ask_before_publishing(recipe, self._progress)
            result = run_recipe(recipe, self._progress)
            self._has_published = not self.is_preview
            page = result_html(result, form, command, self._progress, time.monotonic() - began)
        except MaterializeError as error:
            if isinstance(error, Refused):
                self._refused_codes = tuple(
                    finding.code for finding in error.findings if recipe.policy.refuses(finding)
                )
            page = failure_html(error, form, command, self._progress)
        except Exception as error:
            logging.getLogger("peft_materialize").exception("a job of the page failed")
            fault = MaterializeError(f"an internal error ({type(error).__name__})", "see the server's log")
            page = failure_html(fault, form, command, self._progress)
        return form.hide_token(page)

    def is_repeated_by(self, form: Form, button: Button) -> bool:
        """Return whether a press only asks again for what this job does, as the second half of a double click would."""
        if button != self._button or form.digest() != self._form_id or self._progress.cancelled.is_set():
            return False
        if button == "Accept":
            return not self._refused_codes  # there is nothing new to accept
        return button == "Merge" and not self.done

    def codes_to_accept(self, form: Form) -> tuple[str, ...]:
        """Return the codes that Accept lets pass. There are none for another form, whose findings nobody has seen."""
        if not self._refused_codes or form.digest() != self._form_id:
            return ()
        return tuple(dict.fromkeys([*self._accepted_codes, *self._refused_codes]))

    def codes_still_accepted(self, form: Form) -> tuple[str, ...]:
        """Return the codes that the next job inherits. An acceptance holds for one model, until that is published."""
        if self._has_published or form.model_digest() != self._model_id:
            return ()
        return self._accepted_codes

    @property
    def done(self) -> bool:
        """Whether the job has ended, in any way."""
        return self._outcome.done()

    def as_html(self) -> str:
        """Render the job's progress, or its outcome once it has ended."""
        form = self._form
        if form and not self.done:
            others = "previews" if self.is_preview else "merges"
            waiting = None if self._outcome.running() else f"waiting for other {others} to end"
            page = form.hide_token(progress_html(self._progress, waiting))
        else:
            try:
                page = self._outcome.result()
            except CancelledError:
                page = cancelled_html(PageProgress())
        if self.ignored_press:
            return not_started_html(self.ignored_press) + page
        return page

    def cancel(self) -> None:
        """Ask the job to stop. If it is still waiting for its turn, it never starts."""
        self._progress.cancelled.set()
        self._outcome.cancel()


def _ask_before_publishing(recipe: Recipe, progress: Progress) -> None:
    """Raise a question if the model would go to an existing public repo, though the box for that is not ticked."""
    if not recipe.push_to or recipe.public:
        return
    repo = HubRepo(recipe.push_to, recipe.token, False, progress)
    repo.check_access()
    if repo.is_public:
        raise MaterializeError(
            f"{repo.repo} already exists, and is public. Do you want everyone to see this model?",
            f'if so, tick "{FIELDS["public"].label}"; if not, make that repo private on the Hub, or name another',
        )


class Jobs:
    """Runs the jobs, and remembers the latest job of each browser tab."""

    def __init__(self, hub_only: bool) -> None:
        self.hub_only = hub_only
        self._merge_pool = ThreadPoolExecutor(_MERGES_AT_ONCE)
        self._preview_pool = ThreadPoolExecutor(_PREVIEWS_AT_ONCE)
        self._by_tab: dict[str, Job] = {}  # the oldest first
        self._lock = threading.Lock()
        self._stopping = False

    def latest(self, tab: str) -> Job | None:
        """Return the job that a tab shows."""
        with self._lock:
            return self._by_tab.get(tab)

    def press(self, tab: str, form: Form, button: Button) -> Job:
        """Handle the press of a button, and return the job that answers it.

        If the tab's earlier job is still running, there are three cases. A repeated press joins it. Otherwise a preview
        is cancelled, to make way. A merge is never cancelled by a press, so the new job is refused.
        """
        with self._lock:
            earlier = self._by_tab.get(tab)
            if earlier and earlier.is_repeated_by(form, button):
                return earlier
            is_preview = button == "Preview"
            if earlier and button == "Accept":
                is_preview = earlier.is_preview
            if earlier:
                form = dataclasses.replace(form, accept=earlier.codes_still_accepted(form))
            job = Job(form, button, is_preview)
            if earlier and not earlier.done:
                if not earlier.is_preview:
                    earlier.ignored_press = button
                    job.refuse(form, MaterializeError("an earlier merge is still running", "wait for it, or cancel it"))
                    return job
                earlier.cancel()
            self._by_tab.pop(tab, None)
            try:
                self._make_room()
                if button == "Accept":
                    form = _accepting(form, earlier)
                recipe = form.recipe(self.hub_only, is_preview)
                job.start(form, recipe, self._preview_pool if is_preview else self._merge_pool)
            except MaterializeError as error:
                job.refuse(form, error)
            self._by_tab[tab] = job
            return job

    def _make_room(self) -> None:
        """Forget the oldest finished jobs, and raise if there is no room for another unfinished one."""
        finished = [tab for tab, job in self._by_tab.items() if job.done]
        unfinished_count = len(self._by_tab) - len(finished)
        for tab in finished[:-_MOST_FINISHED_JOBS]:
            del self._by_tab[tab]
        if self._stopping or unfinished_count >= _MOST_UNFINISHED_JOBS:
            raise MaterializeError("the server takes no more jobs now", "try again later")

    def stop(self) -> None:
        """Cancel every job, and wait until each has cleaned up."""
        with self._lock:
            self._stopping = True
            for job in self._by_tab.values():
                job.cancel()
        self._merge_pool.shutdown()
        self._preview_pool.shutdown()


def _accepting(form: Form, refused: Job | None) -> Form:
    """Return the form with the findings accepted that refused the tab's earlier job."""
    codes = refused.codes_to_accept(form) if refused else ()
    if not codes:
        raise MaterializeError(
            "nothing was accepted, since the form is not the one that was refused", "press Preview or Merge"
        )
    return dataclasses.replace(form, accept=codes)
