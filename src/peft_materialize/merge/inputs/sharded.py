"""A state dict that several processes wrote, each its own part. There is one class for each format."""

import functools
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable

from peft_materialize.common.errors import MaterializeError, library_errors
from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.locations.excerpt import Excerpt
from peft_materialize.common.locations.location import MadeFile, Subfolder, natural_order
from peft_materialize.common.locations.ranged import RangedFile
from peft_materialize.formats.tensors.files import read_tensors
from peft_materialize.formats.tensors.shards.distributed import (
    INCOMPLETE_HINT,
    METADATA,
    model_stretches,
    read_distributed,
)
from peft_materialize.formats.tensors.shards.per_rank import read_per_rank, read_rank
from peft_materialize.formats.tensors.shards.safetensors import read_sharded_safetensors
from peft_materialize.formats.tensors.shards.zero import read_zero
from peft_materialize.formats.tensors.sources import Tensors

from .base import open_weights

LATEST = "latest"  # DeepSpeed notes the tag of its last save in this file
_ZERO_TAG = re.compile(r"global_step_?\d+")
_ZERO_MODEL = re.compile(r"(zero_pp_rank_\d+_)?mp_rank_00_model_states\.pt")
_ZERO_OPTIMIZER = re.compile(r"(bf16_)?zero_pp_rank_\d+_mp_rank_00_optim_states\.pt")
_PER_RANK = re.compile(r"model_world_size_(?P<world>\d{1,6})_rank_(?P<rank>\d{1,6})\.pt")
_GATHERED = "pytorch_model_fsdp.bin"  # accelerate's FULL_STATE_DICT, which is read as one rank that has it all
_SAFETENSORS = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")
_MEGATRON_FILES = ("common.pt", "model_optim_rng.pt", "model_rng.pt")
_MEGATRON_FOLDER = re.compile(r"dist_ckpt|mp_rank_00.*|iter_\d+")


def is_adapter_state(names: Iterable[str]) -> bool:
    """Return whether a state dict has PEFT's keys."""
    return any(".lora_" in name or "base_model.model." in name for name in names)


class Shards(ABC):
    """A trainer's shards. `files` has all that decides the tensors, and is what the key hashes."""

    def __init__(self, label: str, files: dict[str, InputFile]) -> None:
        self.label = label
        self.files = files

    @abstractmethod
    def _read(self) -> Tensors: ...

    def read(self) -> Tensors:
        """Return the tensors by their names in the trainer's memory. Only headers are read here."""
        with library_errors(f"the shards in {self.label} are incomplete or damaged", INCOMPLETE_HINT):
            tensors = self._read()
        if not tensors:
            raise MaterializeError(f"the shards in {self.label} hold no model", "pass the model's, not the optimizer's")
        return tensors

    def holds_adapter(self) -> bool:
        """Return whether the shards hold an unmerged adapter."""
        return is_adapter_state(self.read())


class _Distributed(Shards):
    """The format of torch.distributed.checkpoint."""

    def __init__(self, folder: Subfolder, blocks: list[str]) -> None:
        if METADATA not in folder.files:
            raise MaterializeError(
                f"{folder.label} has shards but no {METADATA}, which is written last",
                "wait until it is saved. If it was copied, copy its hidden files too",
            )
        self._whole = {name: folder.open(name) for name in (METADATA, *blocks)}
        super().__init__(folder.label, dict(self._whole))
        metadata = self._whole[METADATA]
        # Of a remote file, only the model's bytes are hashed. A local one is hashed whole, as stored keys have it.
        if isinstance(metadata, RangedFile):
            with library_errors(f"{metadata.label} is damaged", INCOMPLETE_HINT):
                stretches = model_stretches(metadata)
            if stretches:
                self.files |= {name: Excerpt(self._whole[name], stretches.get(name, ())) for name in blocks}

    def _read(self) -> Tensors:
        return read_distributed(self._whole)


class _PerRank(Shards):
    """One pickle for each rank, as verl saves FSDP's state."""

    def _read(self) -> Tensors:
        return read_per_rank(list(self.files.values()))

    def holds_adapter(self) -> bool:
        first_rank = next(iter(self.files.values()))
        return is_adapter_state(read_rank(first_rank))


class _Safetensors(Shards):
    """One safetensors file for each rank, as torch's HuggingFaceStorageWriter saves them."""

    def _read(self) -> Tensors:
        return read_sharded_safetensors(self.files.values())


class ZeroShards(Shards):
    """DeepSpeed's shards. Two thirds of their bytes are the optimizer's, and the key leaves those out."""

    def __init__(self, folder: Subfolder) -> None:
        names = sorted((name for name in folder.files if name.endswith("_states.pt")), key=natural_order)
        models = list(filter(_ZERO_MODEL.fullmatch, names))
        optimizers = list(filter(_ZERO_OPTIMIZER.fullmatch, names))
        others = [name for name in names if name not in models + optimizers]
        if others:
            raise MaterializeError(
                f"{folder.label} holds {others[0]}, as from a run with tensor, pipeline or expert parallelism",
                "convert it with DeepSpeed's ds_to_universal.py, or save the gathered model",
            )
        if not (models and optimizers):
            kind = "optim" if models else "model"
            raise MaterializeError(f"{folder.label} lacks ZeRO's *_{kind}_states.pt, which it needs", INCOMPLETE_HINT)
        whole = {name: folder.open(name) for name in optimizers + models}
        with library_errors(f"the shards in {folder.label} are incomplete or damaged", INCOMPLETE_HINT):
            self._zero = read_zero([whole[name] for name in models], [whole[name] for name in optimizers])
        files: dict[str, InputFile] = {name: Excerpt(file, self._zero.stretches[file]) for name, file in whole.items()}
        files["arrangement"] = MadeFile(folder.label, json.dumps(self._zero.arrangement).encode())
        super().__init__(folder.label, files)

    def _read(self) -> Tensors:
        return dict(self._zero.tensors)


class GatheredState(Shards):
    """A state dict in the files of a transformers folder. verl saves one with PEFT's wrappers still in place."""

    def __init__(self, folder: Subfolder) -> None:
        self._weights, index, _ = open_weights(folder, None)
        super().__init__(folder.label, self._weights | index)

    def _read(self) -> Tensors:
        return self._tensors

    @functools.cached_property
    def _tensors(self) -> Tensors:
        return {name: source for file in self._weights.values() for name, source in read_tensors(file).items()}


def shards_in(folder: Subfolder) -> Shards | None:
    """Open the shards that lie directly in a folder, if there are any."""
    blocks = [name for name in folder.files if name.endswith(".distcp")]
    if blocks:
        if "common.pt" in folder.files:
            refuse_megatron(folder)
        return _Distributed(folder, blocks)
    ranks = _per_rank_names(folder)
    if ranks:
        return _PerRank(folder.label, {name: folder.open(name) for name in ranks})
    parts = list(filter(_SAFETENSORS.fullmatch, folder.files))
    if parts:
        return _Safetensors(folder.label, {name: folder.open(name) for name in parts})
    return ZeroShards(folder) if holds_zero(folder) else None


def holds_zero(folder: Subfolder) -> bool:
    """Return whether DeepSpeed's shards lie directly in a folder."""
    return any(_ZERO_MODEL.fullmatch(name) or _ZERO_OPTIMIZER.fullmatch(name) for name in folder.files)


def zero_folder(checkpoint: Subfolder) -> Subfolder | None:
    """Return the subfolder with DeepSpeed's shards. Of several, it is the one that the file `latest` names."""
    tags = list(filter(_ZERO_TAG.fullmatch, checkpoint.folders))
    latest = checkpoint.peek(LATEST) if len(tags) != 1 else None
    if latest:
        named = latest.read(0, min(latest.size, 256)).decode(errors="replace").strip()
        tags = [name for name in checkpoint.folders if name == named]
    if len(tags) == 1 and holds_zero(checkpoint / tags[0]):
        return checkpoint / tags[0]
    return None


def _per_rank_names(folder: Subfolder) -> list[str]:
    matches = list(filter(None, map(_PER_RANK.fullmatch, folder.files)))
    if not matches:
        return [_GATHERED] if _GATHERED in folder.files else []
    world_sizes = sorted({int(match["world"]) for match in matches})
    if len(world_sizes) > 1:
        raise MaterializeError(f"{folder.label} mixes the shards of runs with {world_sizes} ranks", "keep one run's")
    absent = set(range(world_sizes[0])) - {int(match["rank"]) for match in matches}
    if absent:
        raise MaterializeError(
            f"{folder.label} lacks the shard of rank {min(absent)} of {world_sizes[0]}", INCOMPLETE_HINT
        )
    return sorted((match[0] for match in matches), key=natural_order)


def refuse_megatron(folder: Subfolder) -> None:
    """Refuse Megatron's shards. Their tensors are fused and renamed for each family, which only its converter knows."""
    if _holds_megatron(folder):
        raise MaterializeError(
            f"{folder.label} holds Megatron's shards, which are not read",
            "convert them with Megatron Bridge's AutoBridge.export_ckpt, or with verl.model_merger if verl wrote them",
        )


def _holds_megatron(folder: Subfolder) -> bool:
    """Other trainers name folders `iter_N` too, so only Megatron's own files count."""
    if any(name in folder.files for name in _MEGATRON_FILES):
        return True
    return any(_holds_megatron(folder / name) for name in folder.folders if _MEGATRON_FOLDER.fullmatch(name))
