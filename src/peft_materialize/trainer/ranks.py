"""Sending each rank's samples to the rank that saves, with no collective operation.

If one rank fails inside a collective, such as on an allocation, all the others hang and the run dies. So the messages
go through the process group's key-value store, on the CPU. A sender never waits, and the receiver gives up in time.
"""

import itertools
import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

Message = TypeVar("Message")

# The other ranks wait meanwhile in the next training step, which NCCL aborts after ten minutes by default.
_TIMEOUT = timedelta(minutes=2)
_PART_BYTES = 1 << 22  # the store refuses a value of over 8 MB
_exchange_numbers = itertools.count()  # every rank counts the same exchanges


class AnotherRankFailed(Exception):
    """A rank could not make its message."""


def world_size() -> int:
    """Return the number of processes that train together."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def collect_from_ranks(make_message: Callable[[], Message], args: Any) -> list[Message]:
    """Call `make_message` on every rank. The ranks that save get all the messages, and the others an empty list.

    `args` are the trainer's `TrainingArguments`.
    """
    if world_size() == 1:
        return [make_message()]
    prefix = f"materialize/{next(_exchange_numbers)}"
    store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())  # type: ignore[attr-defined]
    own_rank = dist.get_rank()
    try:
        _send(store, own_rank, make_message())
    except Exception as error:
        _send(store, own_rank, AnotherRankFailed(f"rank {own_rank}: {type(error).__name__}: {error}"))
    if not args.should_save:
        return []
    is_only_receiver = not args.save_on_each_node
    messages = [_receive(store, rank, remove=is_only_receiver) for rank in range(world_size())]
    for message in messages:
        if isinstance(message, AnotherRankFailed):
            raise message
    return messages


def _send(store: Any, rank: int, message: object) -> None:
    """Store a message in parts, and then their number, which tells the receiver that it is whole."""
    data = pickle.dumps(message)
    offsets = range(0, len(data), _PART_BYTES)
    for number, offset in enumerate(offsets):
        store.set(f"{rank}/{number}", data[offset : offset + _PART_BYTES])
    store.set(f"{rank}/parts", str(len(offsets)))


def _receive(store: Any, rank: int, remove: bool) -> Any:
    count_key = f"{rank}/parts"
    store.wait([count_key], _TIMEOUT)
    part_keys = [f"{rank}/{number}" for number in range(int(store.get(count_key)))]
    data = b"".join(store.get(key) for key in part_keys)
    if remove:
        for key in (count_key, *part_keys):
            store.delete_key(key)
    return pickle.loads(data)  # from a rank of this run, as in torch's own `gather_object`
