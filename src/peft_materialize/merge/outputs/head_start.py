"""Starts writing the shards from a guessed plan, during the first merge of a base.

That merge has to hash the base and to import transformers before it knows its key and its plan. The disk, which is
often the limit, would be idle for all that time.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.disk import require_space
from peft_materialize.common.files.memory import fits_in_page_cache
from peft_materialize.common.files.publish import move_file
from peft_materialize.common.files.staging import Staging, stagings_for
from peft_materialize.common.progress import Progress
from peft_materialize.merge.planning.adapter_merge import AdapterMerge
from peft_materialize.merge.planning.guess import guess_tensors, is_same_work
from peft_materialize.merge.planning.operation import Operation

from .shards import Shard, Written, split, write_shards


class _Counted(Progress):
    """Counts the written bytes without showing them."""

    done = 0

    def on_bytes(self, count: int) -> None:
        self.done += count


class HeadStart:
    """Writes the guessed shards into a scratch folder in the background, from the moment it is created."""

    def __init__(self, merge: AdapterMerge, shards: list[Shard], folder: Path, loaded_next: bool) -> None:
        self._shards = shards
        self._folder = folder
        self._progress = _Counted()
        self._size = sum(shard.size for shard in shards)
        require_space(folder, self._size)
        keep_warm = loaded_next and fits_in_page_cache(self._size)
        self._thread = ThreadPoolExecutor(1)
        self._writing = self._thread.submit(
            write_shards, shards, folder, merge.kernel, merge.recipe.workers, self._progress, keep_warm
        )

    def take(self, planned: list[Shard], folder: Path, progress: Progress) -> Written | None:
        """Wait for the shards and move them into `folder` if they are the planned ones. If not, return None."""
        if len(planned) != len(self._shards) or not all(map(_is_same_shard, self._shards, planned)):
            self.discard()
            return None
        progress.on_stage("writing", self._size)
        shown = 0
        while wait([self._writing], 0.05).not_done:
            done = self._progress.done
            progress.advance(done - shown)
            shown = done
        if self._writing.exception():  # the real merge will meet the same error, and name the real path
            self.discard()
            return None
        for shard in planned:
            move_file(self._folder / shard.name, folder / shard.name)
        return self._writing.result()

    def discard(self) -> None:
        """Stop writing, and delete the shards that are still in the scratch folder."""
        self._progress.cancelled.set()
        self._thread.shutdown()
        for shard in self._shards:
            (self._folder / shard.name).unlink(missing_ok=True)
        self._shards = []


def _is_same_shard(guessed: Shard, planned: Shard) -> bool:
    is_alike = (guessed.name, guessed.header) == (planned.name, planned.header)
    return is_alike and all(map(is_same_work, guessed.tensors, planned.tensors))


@contextmanager
def head_start(operation: Operation, beside: Path, loaded_next: bool = False) -> Iterator[HeadStart | None]:
    """Yield a running head start, or None if the base is already known or the plan cannot be guessed.

    `beside` is the output, or any path in the cache's folder of merges. `loaded_next` says that the output will be
    loaded soon. Whatever has not been taken is deleted when the block ends.
    """
    scratch = beside.with_name(f"{beside.name} head start")
    started = None
    with ExitStack() as stack:
        if isinstance(operation, AdapterMerge) and operation.is_slow_to_hash() and not _is_being_built(beside, scratch):
            with suppress(MaterializeError, OSError):  # the real merge says what is wrong, if anything is
                tensors = guess_tensors(operation.spec)
                if tensors:
                    shards = split(tensors, operation.spec.options.max_shard_size)
                    folder = stack.enter_context(Staging(scratch, beside=True)).path
                    started = HeadStart(operation, shards, folder, loaded_next)
                    stack.callback(started.discard)
        yield started


def _is_being_built(*targets: Path) -> bool:
    return any(not staging.dead for target in targets for staging in stagings_for(target))
