"""Finding the shards of an FSDP or verl checkpoint."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from ..errors import MaterializeError, library_errors
from ..sources.location import Location, natural_order
from ..storage.digests import InputFile
from ..tensors.shards.distributed import AGAIN, METADATA, read_distributed
from ..tensors.shards.per_rank import read_per_rank, read_rank
from ..tensors.sources import Tensors

# Where the shards lie in a checkpoint -> where its other files may lie, the last one winning.
SHARD_HOMES = {
    "": ("", "huggingface"),
    "pytorch_model_fsdp_0": ("",),  # Trainer and accelerate
    "actor": ("actor", "actor/huggingface"),  # verl
}
_PER_RANK = re.compile(r"model_world_size_(?P<world>\d{1,6})_rank_(?P<rank>\d{1,6})\.pt")
_GATHERED = "pytorch_model_fsdp.bin"  # accelerate's FULL_STATE_DICT, which is as one rank that has it all


@dataclass(frozen=True)
class Shards:
    label: str
    home: str
    files: dict[str, InputFile]  # `.metadata` or rank 0's comes first

    def read(self) -> Tensors:
        """By their names in the trainer's memory. Only headers are read here."""
        with library_errors(f"the shards in {self.label} are incomplete or damaged", AGAIN):
            tensors = read_distributed(self.files) if METADATA in self.files else read_per_rank([*self.files.values()])
        if not tensors:
            raise MaterializeError(f"the shards in {self.label} hold no model", "pass the model's, not the optimizer's")
        return tensors

    def holds_adapter(self) -> bool:
        return is_adapter_state(self.read() if METADATA in self.files else read_rank(next(iter(self.files.values()))))


def is_adapter_state(names: Iterable[str]) -> bool:
    return any(".lora_" in name or "base_model.model." in name for name in names)


def _shard_names(names: list[str], label: str) -> list[str]:
    if blocks := [name for name in names if name.endswith(".distcp")]:
        if METADATA not in names:
            raise MaterializeError(
                f"{label} has shards but no {METADATA}, which is written last",
                "wait until it is saved. If it was copied, copy its hidden files too",
            )
        return [METADATA, *blocks]
    if not (ranks := list(filter(None, map(_PER_RANK.fullmatch, names)))):
        return [_GATHERED] if _GATHERED in names else []
    if len(worlds := {int(match["world"]) for match in ranks}) > 1:
        raise MaterializeError(f"{label} mixes the shards of runs with {sorted(worlds)} ranks", "keep one run's")
    if absent := set(range(max(worlds))) - {int(match["rank"]) for match in ranks}:
        raise MaterializeError(f"{label} lacks the shard of rank {min(absent)} of {max(worlds)}", AGAIN)
    return sorted((match[0] for match in ranks), key=natural_order)


def find_shards(location: Location) -> Shards | None:
    for home in SHARD_HOMES:
        label = f"{location.label}/{home}".rstrip("/")
        here = {name.rpartition("/")[2]: name for name in location.names(home)}
        if names := _shard_names(list(here), label):
            return Shards(label, home, {name: location.open(here[name]) for name in names})
    return None
