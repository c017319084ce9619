"""Writes all of a plan's tensors into one safetensors file, with no config and no manifest."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import LocalFile
from peft_materialize.common.files.disk import require_space
from peft_materialize.common.files.publish import new_file
from peft_materialize.formats.tensors.files import read_header
from peft_materialize.merge.planning.operation import Operation

from .shards import Shard, write_alone
from .target import Draft, Target, refuse_inputs

# The file has no manifest, so its metadata tells a later run that it may be replaced.
_MARK = {"written_by": "peft-materialize"}
NAME_TAKEN = "choose another name; --overwrite replaces only a file that materialize wrote"


def _is_ours(path: Path) -> bool:
    try:
        _, metadata = read_header(LocalFile(path))
    except MaterializeError:
        return False
    return _MARK.items() <= metadata.items()


class SingleFile(Target):
    """A target that is one safetensors file. It is never a cache hit, and `overwrite` replaces only our own file."""

    path: Path

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        self._overwrite = overwrite

    def find_existing(self, operation: Operation) -> None:
        refuse_inputs(self.path, operation)
        if operation.recipe.verify:
            raise MaterializeError("a lone weights file cannot be run, so verify does not apply", "save a folder")

    @contextmanager
    def draft(self, operation: Operation) -> Iterator[Draft]:
        """Write the file under a temporary name. It is published when the block ends without an error."""
        shard = Shard(self.path.name, list(operation.ready_plan().tensors.values()), {"format": "pt"} | _MARK)
        with new_file(self.path, lambda path: self._overwrite and _is_ours(path), NAME_TAKEN) as staged:
            require_space(self.path.parent, shard.size)
            operation.progress.on_stage("writing", shard.size)
            _, measures = write_alone(shard, staged, operation)
            yield Draft({}, measures)
