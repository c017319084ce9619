"""The page's jobs. They belong to the server, so that they outlast a reload and can be stopped together."""

import logging
import threading
import time
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

from ..errors import Cancelled, MaterializeError
from ..execute import run_recipe
from ..options.recipe import Recipe
from .form import Form
from .status import Watched, failure_html, progress_html, result_html

_MERGES, _PREVIEWS = 2, 4  # at a time
_UNFINISHED, _REMEMBERED = 16, 100


class Job:
    def __init__(self, form: Form, recipe: Recipe, pool: ThreadPoolExecutor) -> None:
        self.values = {  # to fill the form again
            name: form.hide_token(value) if isinstance(value, str) else value for name, value in form.values.items()
        }
        self._progress, self._kind = Watched(), "previews" if recipe.dry_run else "merges"
        self._progress.warnings += form.warnings()
        self._form: Form | None = form
        self._future: Future[str] = pool.submit(self._run, form, recipe)
        self._future.add_done_callback(self._forget_token)

    def _forget_token(self, _: object) -> None:
        self._form = None

    def _run(self, form: Form, recipe: Recipe) -> str:
        began = time.monotonic()
        try:
            result = run_recipe(recipe, self._progress)
            page = result_html(result, form.command(recipe.dry_run), self._progress, time.monotonic() - began)
        except MaterializeError as error:
            page = failure_html(error, self._progress)
        except Exception as error:
            logging.getLogger("peft_materialize").exception("a job of the page failed")
            fault = MaterializeError(f"an internal error ({type(error).__name__})", "see the server's log")
            page = failure_html(fault, self._progress)
        return form.hide_token(page)

    @property
    def done(self) -> bool:
        return self._future.done()

    def as_html(self) -> str:
        if (form := self._form) and not self.done:
            waiting = None if self._future.running() else f"waiting for other {self._kind} to end"
            return form.hide_token(progress_html(self._progress, waiting))
        try:
            return self._future.result()
        except CancelledError:
            return failure_html(Cancelled(), Watched())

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
        return self._of_tab.get(tab)

    def start(self, tab: str, form: Form, preview: bool) -> Job:
        """While the tab has a job, that one is returned, and no other starts."""
        with self._lock:
            if (job := self.of(tab)) and not job.done:
                return job
            self._of_tab.pop(tab, None)
            finished = [other for other, job in self._of_tab.items() if job.done]
            if self._stopping or len(self._of_tab) - len(finished) >= _UNFINISHED:
                raise MaterializeError("the server takes no more jobs now", "try again later")
            for other in finished[:-_REMEMBERED]:
                del self._of_tab[other]
            recipe = form.recipe(self.hub_only, preview)
            self._of_tab[tab] = Job(form, recipe, self._previews if preview else self._merges)
            return self._of_tab[tab]

    def stop(self) -> None:
        """Cancel every job, and wait until each has cleaned up."""
        with self._lock:
            self._stopping = True
        for job in self._of_tab.copy().values():
            job.cancel()
        self._merges.shutdown()
        self._previews.shutdown()
