"""A state dict that several processes wrote, each its own part. One class for each format."""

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
from peft_materialize.formats.tensors.shards.distributed import AGAIN, METADATA, model_stretches, read_distributed
from peft_materialize.formats.tensors.shards.per_rank import read_per_rank, read_rank
from peft_materialize.formats.tensors.shards.safetensors import read_sharded_safetensors
from peft_materialize.formats.tensors.shards.zero import read_zero
from peft_materialize.formats.tensors.sources import Tensors

from .base import open_weights

_PER_RANK = re.compile(r"model_world_size_(?P<world>\d{1,6})_rank_(?P<rank>\d{1,6})\.pt")
_GATHERED = "pytorch_model_fsdp.bin"  # accelerate's FULL_STATE_DICT, which is as one rank that has it all
_SAFETENSORS = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")
_ZERO_MODEL = re.compile(r"(zero_pp_rank_\d+_)?mp_rank_00_model_states\.pt")
_ZERO_OPTIMIZER = re.compile(r"(bf16_)?zero_pp_rank_\d+_mp_rank_00_optim_states\.pt")


def is_adapter_state(names: Iterable[str]) -> bool:
    return any(".lora_" in name or "base_model.model." in name for name in names)


class Shards(ABC):
    """`files` has all that decides the tensors, and is what the key hashes."""

    def __init__(self, label: str, files: dict[str, InputFile]) -> None:
        self.label, self.files = label, files

    @abstractmethod
    def _read(self) -> Tensors: ...

    def read(self) -> Tensors:
        """By their names in the trainer's memory. Only headers are read here."""
        with library_errors(f"the shards in {self.label} are incomplete or damaged", AGAIN):
            tensors = self._read()
        if not tensors:
            raise MaterializeError(f"the shards in {self.label} hold no model", "pass the model's, not the optimizer's")
        return tensors

    def holds_adapter(self) -> bool:
        return is_adapter_state(self.read())


class _Distributed(Shards):
    def __init__(self, folder: Subfolder, blocks: list[str]) -> None:
        if METADATA not in folder.files:
            raise MaterializeError(
                f"{folder.label} has shards but no {METADATA}, which is written last",
                "wait until it is saved. If it was copied, copy its hidden files too",
            )
        self._whole = {name: folder.open(name) for name in (METADATA, *blocks)}
        super().__init__(folder.label, dict(self._whole))
        if isinstance(self._whole[METADATA], RangedFile):  # a local file is hashed whole, as stored keys have it
            with library_errors(f"{self._whole[METADATA].label} is damaged", AGAIN):
                stretches = model_stretches(self._whole[METADATA])
            for name in blocks if stretches else ():
                self.files[name] = Excerpt(self._whole[name], (stretches or {}).get(name, ()))

    def _read(self) -> Tensors:
        return read_distributed(self._whole)


class _PerRank(Shards):
    def _read(self) -> Tensors:
        return read_per_rank([*self.files.values()])

    def holds_adapter(self) -> bool:
        return is_adapter_state(read_rank(next(iter(self.files.values()))))


class _Safetensors(Shards):
    def _read(self) -> Tensors:
        return read_sharded_safetensors(self.files.values())


class ZeroShards(Shards):
    """Two thirds of its files are the optimizer's, so the headers are read at once to leave those out of the key."""

    def __init__(self, folder: Subfolder) -> None:
        names = sorted((name for name in folder.files if name.endswith("_states.pt")), key=natural_order)
        models, optimizers = (list(filter(kind.fullmatch, names)) for kind in (_ZERO_MODEL, _ZERO_OPTIMIZER))
        if others := [name for name in names if name not in models + optimizers]:
            raise MaterializeError(
                f"{folder.label} holds {others[0]}, as from a run with tensor, pipeline or expert parallelism",
                "convert it with DeepSpeed's ds_to_universal.py, or save the gathered model",
            )
        if not (models and optimizers):
            raise MaterializeError(
                f"{folder.label} lacks ZeRO's *_{'optim' if models else 'model'}_states.pt, which it needs", AGAIN
            )
        whole = {name: folder.open(name) for name in optimizers + models}
        with library_errors(f"the shards in {folder.label} are incomplete or damaged", AGAIN):
            self._zero = read_zero([whole[name] for name in models], [whole[name] for name in optimizers])
        files: dict[str, InputFile] = {name: Excerpt(file, self._zero.stretches[file]) for name, file in whole.items()}
        super().__init__(
            folder.label, files | {"arrangement": MadeFile(folder.label, json.dumps(self._zero.arrangement).encode())}
        )

    def _read(self) -> Tensors:
        return dict(self._zero.tensors)


class GatheredState(Shards):
    """A state dict in the files of a transformers folder. verl saves one with PEFT's wrappers still in place."""

    def __init__(self, folder: Subfolder) -> None:
        self._weights, index, _ = open_weights(folder.location, folder.name, None)
        super().__init__(folder.label, self._weights | index)

    def _read(self) -> Tensors:
        return self._tensors

    @functools.cached_property
    def _tensors(self) -> Tensors:
        return {name: source for file in self._weights.values() for name, source in read_tensors(file).items()}


def holds_zero(folder: Subfolder) -> bool:
    return any(_ZERO_MODEL.fullmatch(name) or _ZERO_OPTIMIZER.fullmatch(name) for name in folder.files)


def _per_rank_names(folder: Subfolder) -> list[str]:
    if not (ranks := list(filter(None, map(_PER_RANK.fullmatch, folder.files)))):
        return [_GATHERED] if _GATHERED in folder.files else []
    if len(worlds := {int(match["world"]) for match in ranks}) > 1:
        raise MaterializeError(f"{folder.label} mixes the shards of runs with {sorted(worlds)} ranks", "keep one run's")
    if absent := set(range(max(worlds))) - {int(match["rank"]) for match in ranks}:
        raise MaterializeError(f"{folder.label} lacks the shard of rank {min(absent)} of {max(worlds)}", AGAIN)
    return sorted((match[0] for match in ranks), key=natural_order)


def refuse_megatron(folder: Subfolder) -> None:
    """Its tensors are fused and renamed for each model family, which only its own converter knows."""
    if "common.pt" in folder.files or any(
        re.fullmatch(r"dist_ckpt|mp_rank_00.*|iter_\d+", one) for one in folder.folders
    ):
        raise MaterializeError(
            f"{folder.label} holds Megatron's shards, which are not read",
            "convert them with Megatron Bridge's AutoBridge.export_ckpt, or with verl.model_merger if verl wrote them",
        )


def shards_in(folder: Subfolder) -> Shards | None:
    """Those directly in the folder."""
    if blocks := [name for name in folder.files if name.endswith(".distcp")]:
        if "common.pt" in folder.files:
            refuse_megatron(folder)
        return _Distributed(folder, blocks)
    if names := _per_rank_names(folder):
        return _PerRank(folder.label, {name: folder.open(name) for name in names})
    if names := list(filter(_SAFETENSORS.fullmatch, folder.files)):
        return _Safetensors(folder.label, {name: folder.open(name) for name in names})
    return ZeroShards(folder) if holds_zero(folder) else None
