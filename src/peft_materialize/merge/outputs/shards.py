"""Splitting tensors into safetensors files, and writing them."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from peft_materialize.common.errors import EnvironmentFailure, os_errors
from peft_materialize.common.files.digests import InputFile, digest_of
from peft_materialize.common.files.disk import sync_folder
from peft_materialize.common.files.hashing import digests
from peft_materialize.common.files.sink import FileSink
from peft_materialize.common.files.text import large_json_bytes
from peft_materialize.common.progress import Advance, Progress, in_parallel
from peft_materialize.common.version import MERGE_REVISION
from peft_materialize.formats.tensors.dtypes import DTYPES, Shape
from peft_materialize.merge.compute.kernels.kernel import Kernel
from peft_materialize.merge.inputs.base import Base
from peft_materialize.merge.manifest import FileRecord
from peft_materialize.merge.planning.operation import Operation

if TYPE_CHECKING:
    from peft_materialize.merge.compute.kernels.measure import Measure
    from peft_materialize.merge.compute.plan import PlannedTensor

INDEX = "model.safetensors.index.json"
# Smaller tensors are mostly Python's work, and threads would spend longer on handing over the GIL than on them.
_THREADS_FROM = 1 << 16
_compact_json = json.JSONEncoder(separators=(",", ":")).encode


def default_shard_size(total: int) -> int:
    """sha256 is serial within a file, so shards set the parallelism: about 32 of them, whatever the machine."""
    return min(max(total // 32, 128_000_000), 5_000_000_000)


@functools.lru_cache(maxsize=256)
def _dtype_and_shape(dtype: str, shape: Shape) -> str:
    return f'"dtype":"{dtype}","shape":[{",".join(map(str, shape))}]'


def _entry(tensor: PlannedTensor, start: int) -> str:
    """A tensor's part of the header. Python's encoder would take longer for it than a small tensor takes to merge."""
    name = json.encoder.encode_basestring_ascii(tensor.name)
    return f'{name}:{{{_dtype_and_shape(tensor.dtype, tensor.shape)},"data_offsets":[{start},{start + tensor.size}]}}'


@dataclass
class Shard:
    name: str
    tensors: list[PlannedTensor]
    metadata: dict[str, str]
    known_digest: str | None = None

    def __post_init__(self) -> None:
        self.tensors = sorted(self.tensors, key=lambda tensor: -DTYPES[tensor.dtype][1])  # keeps each one aligned
        entries = [f'"__metadata__":{_compact_json(self.metadata)}']
        end = 0
        for tensor in self.tensors:
            entries.append(_entry(tensor, end))
            end += tensor.size
        text = f"{{{','.join(entries)}}}".encode()
        text += b" " * (-len(text) % 8)
        self.header = len(text).to_bytes(8, "little") + text
        self.size = len(self.header) + end

    def write(
        self, path: Path, kernel: Kernel, advance: Advance, keep_warm: bool = False
    ) -> tuple[FileRecord, dict[str, Measure]]:
        with os_errors(path), FileSink(path, self.size, advance, keep_warm, self.known_digest) as sink:
            sink.write(self.header)
            measures = {tensor.name: kernel.write(tensor, sink, in_pool=True) for tensor in self.tensors}
            record = FileRecord(sink.finish(), self.size)
        return record, {name: measure for name, measure in measures.items() if measure}

    def identity(self, base: Base | None) -> str | None:
        """A digest that decides its bytes, if it holds only the base's own values and the base has been hashed."""
        if base is None or not all(file.sha256 for file in base.files.values()):
            return None
        if any(tensor.changes or tensor.fp8 for tensor in self.tensors):
            return None
        if not all(
            tensor.source in (base.tensors.get(tensor.name), base.stored_tensors.get(tensor.name))
            for tensor in self.tensors
        ):
            return None
        how = base.on_load and dataclasses.astuple(base.on_load)
        return digest_of([MERGE_REVISION, digests(base.files), how, hashlib.sha256(self.header).hexdigest()])


def split(tensors: Iterable[PlannedTensor], limit: int | None, changed: Container[str] = ()) -> list[Shard]:
    """No file is larger than the limit, header included, unless one tensor is.

    The tensors that stay as they are get shards of their own, which are then the same for each checkpoint of a run.
    `changed` names those whose edits an engine has yet to give.
    """
    tensors = list(tensors)
    limit = limit or default_shard_size(sum(tensor.size for tensor in tensors))
    costs = {tensor.name: tensor.size + len(_entry(tensor, limit)) + 2 for tensor in tensors}
    if len(groups := _packed(tensors, costs, limit)) == 1:
        return [Shard("model.safetensors", tensors, {"format": "pt"})]
    edited = {tensor.name for tensor in tensors if tensor.changes or tensor.name in changed}
    groups = [
        group
        for is_edited in (False, True)
        for group in _packed([tensor for tensor in tensors if (tensor.name in edited) == is_edited], costs, limit)
    ]
    names = [f"model-{number:05}-of-{len(groups):05}.safetensors" for number in range(1, len(groups) + 1)]
    return [Shard(name, group, {"format": "pt"}) for name, group in zip(names, groups, strict=True)]


def _packed(tensors: list[PlannedTensor], costs: Mapping[str, int], limit: int) -> list[list[PlannedTensor]]:
    groups: list[list[PlannedTensor]] = []
    room = -1
    for tensor in tensors:
        if costs[tensor.name] > room:
            groups.append([])
            room = limit - 64  # the header's length, metadata and padding
        groups[-1].append(tensor)
        room -= costs[tensor.name]
    return groups


def small_files(operation: Operation, shards: list[Shard]) -> dict[str, InputFile | bytes]:
    """Return the side files, the card and the licence, and the index if there are several shards."""
    plan = operation.ready_plan()
    files = {**operation.cards(), **plan.side_files}
    if len(shards) > 1:
        total_size = sum(tensor.size for tensor in plan.tensors.values())
        weight_map = dict(sorted((tensor.name, shard.name) for shard in shards for tensor in shard.tensors))
        metadata = {"total_parameters": plan.param_count, "total_size": total_size}
        files[INDEX] = large_json_bytes({"metadata": metadata, "weight_map": weight_map})
    return files


def write_small_file(path: Path, content: InputFile | bytes, advance: Advance) -> FileRecord:
    size = len(content) if isinstance(content, bytes) else content.size
    path.parent.mkdir(parents=True, exist_ok=True)
    with os_errors(path), FileSink(path, size, advance) as sink:
        for chunk in [memoryview(content)] if isinstance(content, bytes) else content.chunks():
            sink.write(chunk)
        record = FileRecord(sink.finish(), size)
    if isinstance(content, InputFile) and content.sha256 not in (None, record.sha256):
        raise EnvironmentFailure(f"{content.label} has changed since it was hashed", "run again, with --rehash")
    return record


def write_folder(
    operation: Operation, shards: list[Shard], folder: Path, present: Mapping[str, FileRecord], keep_warm: bool
) -> tuple[dict[str, FileRecord], dict[str, Measure]]:
    """Every file is on disk when this returns. The shards in `present` are in the folder already."""
    plan, kernel, progress = operation.ready_plan(), operation.kernel, operation.progress
    progress.on_stage("writing", plan.size - sum(record.size for record in present.values()))
    small = small_files(operation, shards)
    # With no shards to plan, the files of a finished model are copied, and those are large.
    workers = 1 if shards else operation.recipe.workers
    records = in_parallel(
        lambda name, advance: write_small_file(folder / name, small[name], advance), list(small), workers, progress
    )
    files = dict(zip(small, records, strict=True))
    files |= present
    lacking = [shard for shard in shards if shard.name not in present]
    written = write_shards(lacking, folder, kernel, operation.recipe.workers, progress, keep_warm)
    for parent in {(folder / name).parent for name in files}:
        sync_folder(parent)
    return files | written.files, written.measures


class Written(NamedTuple):
    files: dict[str, FileRecord]
    measures: dict[str, Measure]


def write_shards(
    shards: list[Shard], folder: Path, kernel: Kernel, workers: int | None, progress: Progress, keep_warm: bool
) -> Written:
    order = sorted(shards, key=lambda shard: -shard.size)  # so that the workers end together
    has_tiny_tensors = sum(shard.size for shard in shards) < _THREADS_FROM * sum(len(one.tensors) for one in shards)
    results = in_parallel(
        lambda shard, advance: shard.write(folder / shard.name, kernel, advance, keep_warm),
        order,
        workers or (1 if has_tiny_tensors else None),
        progress,
    )
    files = {shard.name: record for shard, (record, _) in zip(order, results, strict=True)}
    return Written(files, {name: measure for _, by_name in results for name, measure in by_name.items()})


def write_alone(shard: Shard, path: Path, operation: Operation) -> tuple[FileRecord, dict[str, Measure]]:
    """On a worker thread all the same, which is where a kernel may limit its threads."""
    [written] = in_parallel(
        lambda one, advance: one.write(path, operation.kernel, advance), [shard], 1, operation.progress
    )
    return written
