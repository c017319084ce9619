"""The part of each weight that this rank holds under FSDP1, FSDP2, tensor parallelism or ZeRO-3. None is gathered."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@dataclass
class FlatShard:
    """A stretch of the flattened weight, as FSDP1 and ZeRO-3 cut it."""

    values: Tensor
    start: int

    def sample(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return which of these positions in the flattened weight are held here, and the values of those."""
        is_held = (positions >= self.start) & (positions < self.start + len(self.values))
        return is_held, self.values[positions[is_held] - self.start]

    def write_into(self, whole: Tensor) -> None:
        """Copy the values to their place in the whole weight."""
        whole.view(-1)[self.start : self.start + len(self.values)] = self.values


@dataclass
class BlockShard:
    """Some indices along each dimension of the weight, as a DTensor is cut. An unsharded weight has them all."""

    values: Tensor
    shape: tuple[int, ...]  # of the whole weight
    indices: dict[int, Tensor]  # for each dimension that is cut: the whole weight's index of each of ours

    def sample(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return which of these positions in the flattened weight are held here, and the values of those."""
        coordinates = list(torch.unravel_index(positions, self.shape or (1,)))
        is_held = torch.ones_like(positions, dtype=torch.bool)
        for dimension, indices in self.indices.items():
            local_index = torch.full((self.shape[dimension],), -1, device="cpu")
            local_index[indices] = torch.arange(len(indices), device="cpu")
            coordinates[dimension] = local_index[coordinates[dimension]]
            is_held &= coordinates[dimension] >= 0
        return is_held, torch.atleast_1d(self.values)[tuple(axis[is_held] for axis in coordinates)]

    def write_into(self, whole: Tensor) -> None:
        """Copy the values to their place in the whole weight."""
        if not self.indices:
            whole.copy_(self.values)
            return
        axes = [self.indices.get(dimension, torch.arange(size)) for dimension, size in enumerate(self.shape)]
        whole[torch.meshgrid(*axes, indexing="ij")] = self.values


Shard = FlatShard | BlockShard


class LocalWeight(NamedTuple):
    """A float parameter or buffer of the base, as this rank sees it."""

    key: str  # its name in the model, with any wrappers' parts
    shape: tuple[int, ...]  # of the whole weight
    shard: Shard
    is_sharded: bool
    requires_grad: bool | None  # None for a buffer


def is_sharded(model: Any) -> bool:
    """Return whether the ranks hold different parts of the model's weights."""
    if any(isinstance(module, FSDPModule | FullyShardedDataParallel) for module in model.modules()):
        return True
    return any(isinstance(parameter, DTensor) or hasattr(parameter, "ds_id") for parameter in model.parameters())


def local_weights(outer: Any, inner: Any, adapter_names: set[str]) -> Iterator[LocalWeight]:
    """Yield the weights of `inner`, the transformers model inside `outer`, but for quantized ones and adapters'."""
    fsdp1_weights = _fsdp1_weights(outer)
    for module_name, module in inner.named_modules(remove_duplicate=False):
        if adapter_names.intersection(module_name.split(".")):
            continue
        weights = _own_weights(module) | fsdp1_weights.get(module, {})
        for name, weight in weights.items():
            if name not in adapter_names and weight.shard.values.dtype in _FLOATS:
                yield weight._replace(key=f"{module_name}.{name}".removeprefix("."))


def _own_weights(module: torch.nn.Module) -> dict[str, LocalWeight]:
    """Return a module's parameters and saved buffers, without those of its children."""
    weights = {}
    for name, parameter in module._parameters.items():
        if parameter is not None and name != "_flat_param" and not hasattr(parameter, "quant_state"):
            weights[name] = _local_weight(name, parameter, parameter.requires_grad)
    for name, buffer in module._buffers.items():
        if buffer is not None and name not in module._non_persistent_buffers_set:
            weights[name] = _local_weight(name, buffer, None)
    return weights


def _local_weight(name: str, tensor: Any, requires_grad: bool | None) -> LocalWeight:
    if hasattr(tensor, "ds_id"):
        return LocalWeight(name, tuple(tensor.ds_shape), _zero3_shard(tensor), True, requires_grad)
    shape = tuple(tensor.shape)
    if isinstance(tensor, DTensor):
        return LocalWeight(name, shape, _dtensor_shard(tensor), True, requires_grad)
    return LocalWeight(name, shape, BlockShard(tensor.detach(), shape, {}), False, requires_grad)


def _zero3_shard(parameter: Any) -> FlatShard:
    """Return this rank's partition, without its padding. It is empty if DeepSpeed has offloaded it to NVMe."""
    partition = parameter.ds_tensor
    start = dist.get_rank(parameter.ds_process_group) * partition.ds_numel
    is_in_memory = partition.status.name == "AVAILABLE"
    count = max(0, parameter.ds_numel - start) if is_in_memory else 0
    return FlatShard(partition.detach().view(-1)[:count], start)


def _dtensor_shard(tensor: DTensor) -> BlockShard:
    """Find the local block's indices by letting torch cut a range of indices alike, which needs no communication."""
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError("a weight is a partial sum over ranks")
    cut_dimensions = [getattr(placement, "dim", None) for placement in tensor.placements]
    indices = {}
    for dimension in {dimension for dimension in cut_dimensions if dimension is not None}:
        placements = [
            placement if cut == dimension else Replicate()
            for placement, cut in zip(tensor.placements, cut_dimensions, strict=True)
        ]
        along_dimension = [-1 if axis == dimension else 1 for axis in range(tensor.ndim)]
        all_indices = torch.arange(tensor.shape[dimension]).view(along_dimension)
        own_indices = distribute_tensor(all_indices, tensor.device_mesh, placements, src_data_rank=None)
        indices[dimension] = own_indices.to_local().flatten().cpu()
    return BlockShard(tensor.to_local().detach(), tuple(tensor.shape), indices)


def _fsdp1_weights(model: Any) -> dict[torch.nn.Module, dict[str, LocalWeight]]:
    """Return, by module and name, the parameters that FSDP1 has joined into one flat parameter for each unit."""
    weights: dict[torch.nn.Module, dict[str, LocalWeight]] = {}
    for unit in FullyShardedDataParallel.fsdp_modules(model):
        if unit._handle is None:
            continue
        flat = unit._handle.flat_param
        own_part = getattr(flat, "_local_shard", flat).detach()  # it has that name from the first forward pass on
        for index, (name, module, _) in enumerate(flat._param_infos):
            place: Any = flat._shard_param_infos[index]
            shard = FlatShard(own_part[:0], 0)
            if place.in_shard:
                values = own_part[place.offset_in_shard : place.offset_in_shard + place.numel_in_shard]
                shard = FlatShard(values, place.intra_param_start_idx)
            parameter = flat._params[index] if flat._params else flat  # only `use_orig_params` keeps the originals
            weight = LocalWeight(name, tuple(flat._shapes[index]), shard, True, parameter.requires_grad)
            weights.setdefault(module, {})[name] = weight
        for tied in flat._shared_param_infos:
            weights.setdefault(tied.module, {})[tied.param_name] = weights[tied.prim_module][tied.prim_param_name]
    return weights


def join_shards(shape: tuple[int, ...], shards: list[Shard]) -> Tensor | None:
    """Return the whole weight on the CPU, or None if the shards do not cover it."""
    whole = torch.empty(shape, dtype=shards[0].values.dtype, device="cpu")
    is_covered = torch.zeros(shape, dtype=torch.bool, device="cpu")
    for shard in shards:
        if shard.values.numel():
            shard.write_into(whole)
            dataclasses.replace(shard, values=torch.ones_like(shard.values, dtype=torch.bool)).write_into(is_covered)
    return whole if is_covered.all() else None
