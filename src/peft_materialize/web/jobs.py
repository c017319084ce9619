"""The page's jobs. They belong to the server, so that they outlast a reload and can be stopped together."""

import dataclasses
import logging
import threading
import time
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Literal

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import digest_of
from peft_materialize.common.findings import Refused
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.merge.pipeline import run_recipe

from .form import Form
from .status import Watched, cancelled_html, failure_html, not_started_html, progress_html, result_html

Button = Literal["Preview", "Merge", "Accept"]
_MERGES, _PREVIEWS = 2, 4  # at a time
_UNFINISHED, _REMEMBERED = 16, 100


class Job:
    """What one press of a button led to. It is either started or refused."""

    def __init__(self, form: Form, is_preview: bool) -> None:
        self.is_preview = is_preview
        self.ignored_press: Button | None = None  # the latest that came while this was running
        self._choices_digest = digest_of(form.choices())
        self._to_accept: tuple[str, ...] = ()
        self._progress = Watched()
        self._form: Form | None = None  # only while it runs, as it holds the token
        self._future: Future[str] = Future()

    def refuse(self, form: Form, error: MaterializeError) -> None:
        self._future.set_result(form.hide_token(failure_html(error, form, "", self._progress)))

    def start(self, form: Form, recipe: Recipe, pool: ThreadPoolExecutor) -> None:
        self._progress.warnings += form.warnings()
        self._form = form
        self._future = pool.submit(self._run, form, recipe)
        self._future.add_done_callback(self._forget_token)

    def _forget_token(self, _: object) -> None:
        self._form = None

    def _run(self, form: Form, recipe: Recipe) -> str:
        began, command = time.monotonic(), ""
        try:
            command = form.command(recipe)
            result = run_recipe(recipe, self._progress)
            page = result_html(result, form, command, self._progress, time.monotonic() - began)
        except MaterializeError as error:
            if isinstance(error, Refused):
                self._to_accept = (*form.accept, *(one.code for one in error.findings if recipe.policy.refuses(one)))
            page = failure_html(error, form, command, self._progress)
        except Exception as error:
            logging.getLogger("peft_materialize").exception("a job of the page failed")
            fault = MaterializeError(f"an internal error ({type(error).__name__})", "see the server's log")
            page = failure_html(fault, form, command, self._progress)
        return form.hide_token(page)

    def codes_to_accept(self, form: Form) -> tuple[str, ...]:
        """Those that refused this job. None for another form, whose findings nobody has seen."""
        return tuple(dict.fromkeys(self._to_accept)) if digest_of(form.choices()) == self._choices_digest else ()

    @property
    def done(self) -> bool:
        return self._future.done()

    def as_html(self) -> str:
        if (form := self._form) and not self.done:
            others = "previews" if self.is_preview else "merges"
            waiting = None if self._future.running() else f"waiting for other {others} to end"
            page = form.hide_token(progress_html(self._progress, waiting))
        else:
            try:
                page = self._future.result()
            except CancelledError:
                page = cancelled_html(Watched())
        return not_started_html(self.ignored_press) + page if self.ignored_press else page

    def cancel(self) -> None:
        self._progress.cancelled.set()
        self._future.cancel()  # one that is still waiting never starts


class Jobs:
    """The latest job of each browser tab."""

    def __init__(self, hub_only: bool) -> None:
        self.hub_only = hub_only
        self._merges, self._previews = ThreadPoolExecutor(_MERGES), ThreadPoolExecutor(_PREVIEWS)
        self._of_tab: dict[str, Job] = {}
        self._lock = threading.Lock()
        self._stopping = False

    def of(self, tab: str) -> Job | None:
        with self._lock:
            return self._of_tab.get(tab)

    def press(self, tab: str, form: Form, button: Button) -> Job:
        """A running preview of the tab gives way. A running merge does not, and stays the tab's job."""
        with self._lock:
            earlier = self._of_tab.get(tab)
            repeats_preview = button == "Accept" and earlier is not None and earlier.is_preview
            job = Job(form, button == "Preview" or repeats_preview)
            if earlier and not earlier.done:
                if not earlier.is_preview:
                    earlier.ignored_press = button
                    job.refuse(form, MaterializeError("an earlier merge is still running", "wait for it, or cancel it"))
                    return job
                earlier.cancel()
            self._of_tab.pop(tab, None)
            try:
                self._make_room()
                form = _accepting(form, earlier) if button == "Accept" else form
                recipe = form.recipe(self.hub_only, job.is_preview)
                job.start(form, recipe, self._previews if job.is_preview else self._merges)
            except MaterializeError as error:
                job.refuse(form, error)
            self._of_tab[tab] = job
            return job

    def _make_room(self) -> None:
        finished = [tab for tab, job in self._of_tab.items() if job.done]
        unfinished = len(self._of_tab) - len(finished)
        for tab in finished[:-_REMEMBERED]:
            del self._of_tab[tab]
        if self._stopping or unfinished >= _UNFINISHED:
            raise MaterializeError("the server takes no more jobs now", "try again later")

    def stop(self) -> None:
        """Cancel every job, and wait until each has cleaned up."""
        with self._lock:
            self._stopping = True
            for job in self._of_tab.values():
                job.cancel()
        self._merges.shutdown()
        self._previews.shutdown()


def _accepting(form: Form, refused: Job | None) -> Form:
    if not (codes := refused.codes_to_accept(form) if refused else ()):
        raise MaterializeError(
            "nothing was accepted, since the form is not the one that was refused", "press Preview or Merge"
        )
    return dataclasses.replace(form, accept=codes)
