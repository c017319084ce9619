"""Splits a plan's tensors into safetensors files (shards), and writes those and the other files of a model."""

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
# If the average tensor has fewer bytes than this, one thread writes them all. Their time is mostly Python's, and
# several threads would spend longer on handing over the GIL than on the tensors.
_THREADS_FROM = 1 << 16
_compact_json = json.JSONEncoder(separators=(",", ":")).encode


def default_shard_size(total: int) -> int:
    """Return the shard size that gives a model of `total` bytes about 32 shards, on any machine.

    A file can only be hashed from start to end, so the number of shards limits how many threads can work.
    """
    return min(max(total // 32, 128_000_000), 5_000_000_000)


@functools.lru_cache(maxsize=256)
def _dtype_and_shape(dtype: str, shape: Shape) -> str:
    return f'"dtype":"{dtype}","shape":[{",".join(map(str, shape))}]'


def _entry(tensor: PlannedTensor, start: int) -> str:
    """Return a tensor's JSON in the header. `json.dumps` would take longer than a small tensor takes to merge."""
    name = json.encoder.encode_basestring_ascii(tensor.name)
    return f'{name}:{{{_dtype_and_shape(tensor.dtype, tensor.shape)},"data_offsets":[{start},{start + tensor.size}]}}'


@dataclass
class Shard:
    """One safetensors file to write. Its `header` and its `size` in bytes are known before any tensor is computed."""

    name: str
    tensors: list[PlannedTensor]
    metadata: dict[str, str]
    known_digest: str | None = None  # its sha256, if the same bytes have been written before

    def __post_init__(self) -> None:
        # The widest dtypes come first, which keeps every tensor aligned.
        self.tensors = sorted(self.tensors, key=lambda tensor: -DTYPES[tensor.dtype][1])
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
        """Write the file, and return its record and the measure of each changed tensor."""
        with os_errors(path), FileSink(path, self.size, advance, keep_warm, self.known_digest) as sink:
            sink.write(self.header)
            measures = {tensor.name: kernel.write(tensor, sink, in_pool=True) for tensor in self.tensors}
            record = FileRecord(sink.finish(), self.size)
        return record, {name: measure for name, measure in measures.items() if measure}

    def identity(self, base: Base | None) -> str | None:
        """Return a digest that determines the shard's bytes, so that other merges of the same base can share it.

        The result is None unless the shard holds only the base's own values, and the base has been hashed.
        """
        if base is None or not all(file.sha256 for file in base.files.values()):
            return None
        if any(tensor.changes or tensor.fp8 for tensor in self.tensors):
            return None
        if not all(
            tensor.source in (base.tensors.get(tensor.name), base.stored_tensors.get(tensor.name))
            for tensor in self.tensors
        ):
            return None
        quantization = base.on_load and dataclasses.astuple(base.on_load)
        return digest_of([MERGE_REVISION, digests(base.files), quantization, hashlib.sha256(self.header).hexdigest()])


def split(tensors: Iterable[PlannedTensor], limit: int | None, changed: Container[str] = ()) -> list[Shard]:
    """Group tensors into shards of at most `limit` bytes with their headers. A larger tensor gets a shard to itself.

    Unchanged tensors get shards of their own, which are then the same for each checkpoint of a run. `changed` names the
    tensors that will change, for an engine that has not computed their edits yet.
    """
    tensors = list(tensors)
    limit = limit or default_shard_size(sum(tensor.size for tensor in tensors))
    costs = {tensor.name: tensor.size + len(_entry(tensor, limit)) + 2 for tensor in tensors}
    if len(_packed(tensors, costs, limit)) == 1:
        return [Shard("model.safetensors", tensors, {"format": "pt"})]
    edited = [tensor for tensor in tensors if tensor.changes or tensor.name in changed]
    unedited = [tensor for tensor in tensors if not (tensor.changes or tensor.name in changed)]
    groups = _packed(unedited, costs, limit) + _packed(edited, costs, limit)
    names = [f"model-{number:05}-of-{len(groups):05}.safetensors" for number in range(1, len(groups) + 1)]
    return [Shard(name, group, {"format": "pt"}) for name, group in zip(names, groups, strict=True)]


def _packed(tensors: list[PlannedTensor], costs: Mapping[str, int], limit: int) -> list[list[PlannedTensor]]:
    """Fill one group after another, in the tensors' order. `costs` has the bytes that each adds to a file."""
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
    """Write or copy a file that is not a shard, and return its record."""
    size = len(content) if isinstance(content, bytes) else content.size
    path.parent.mkdir(parents=True, exist_ok=True)
    with os_errors(path), FileSink(path, size, advance) as sink:
        if isinstance(content, bytes):
            sink.write(content)
        else:
            for chunk in content.chunks():
                sink.write(chunk)
        record = FileRecord(sink.finish(), size)
    if isinstance(content, InputFile) and content.sha256 not in (None, record.sha256):
        raise EnvironmentFailure(f"{content.label} has changed since it was hashed", "run again, with --rehash")
    return record


def write_folder(
    operation: Operation, shards: list[Shard], folder: Path, present: Mapping[str, FileRecord], keep_warm: bool
) -> tuple[dict[str, FileRecord], dict[str, Measure]]:
    """Write all of a model's files except the manifest, and flush them to disk. Return their records and measures.

    The shards in `present` are in the folder already.
    """
    plan = operation.ready_plan()
    progress = operation.progress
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
    written = write_shards(lacking, folder, operation.kernel, operation.recipe.workers, progress, keep_warm)
    for parent in {(folder / name).parent for name in files}:
        sync_folder(parent)
    return files | written.files, written.measures


class Written(NamedTuple):
    """The record of each written shard, and the measure of each changed tensor, both by name."""

    files: dict[str, FileRecord]
    measures: dict[str, Measure]


def write_shards(
    shards: list[Shard], folder: Path, kernel: Kernel, workers: int | None, progress: Progress, keep_warm: bool
) -> Written:
    """Write shards into a folder, with each in one worker thread."""
    order = sorted(shards, key=lambda shard: -shard.size)  # so that the workers end together
    tensor_count = sum(len(shard.tensors) for shard in shards)
    if not workers and sum(shard.size for shard in shards) < _THREADS_FROM * tensor_count:
        workers = 1
    results = in_parallel(
        lambda shard, advance: shard.write(folder / shard.name, kernel, advance, keep_warm),
        order,
        workers,
        progress,
    )
    files = {shard.name: record for shard, (record, _) in zip(order, results, strict=True)}
    return Written(files, {name: measure for _, by_name in results for name, measure in by_name.items()})


def write_alone(shard: Shard, path: Path, operation: Operation) -> tuple[FileRecord, dict[str, Measure]]:
    """Write one shard. That happens in a worker thread, since the kernel may limit torch's threads only there."""
    [written] = in_parallel(
        lambda _, advance: shard.write(path, operation.kernel, advance), [shard], 1, operation.progress
    )
    return written
