"""Joining the changes that several adapters make to one matrix.

mean   Σ wᵢ·δᵢ / N
dare   the same, after each value of δᵢ is kept with probability `density` and divided by it
ties   each δᵢ keeps its largest values; the sign of their sum wins; the wᵢ·δᵢ of that sign are averaged
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from peft_materialize.merge.compute.edits import Combine

Delta = Callable[[Tensor, int], Tensor]  # one adapter's change to a tile, given the tile and its first row
Scan = Callable[[], Iterator[tuple[Tensor, int]]]
_LOW_BITS = 16


def dare_mask(seed: str, adapter: int, start: int, count: int, density: float) -> Tensor:
    """For a range of the flattened tensor. It depends on the position alone, so tiles of any size agree."""
    bits = np.random.PCG64(int.from_bytes(hashlib.sha256(f"{adapter} {seed}".encode()).digest())).advance(start)
    return torch.from_numpy(np.random.Generator(bits).random(count) < density)


def _sizes(delta: Tensor) -> Tensor:
    """Floats that are not negative sort as their bits do."""
    return delta.abs().float().view(torch.int32)


class _Largest:
    """Keeps the k largest values of a change, exactly, without holding it: two passes count their bits."""

    def __init__(self, changes: Callable[[], Iterator[Tensor]], k: int) -> None:
        high, k = self._kth((_sizes(delta).view(-1) >> _LOW_BITS for delta in changes()), k)
        candidates = (sizes[sizes >> _LOW_BITS == high] for sizes in map(_sizes, changes()))
        low, self._equals = self._kth((sizes & (1 << _LOW_BITS) - 1 for sizes in candidates), k)
        self._least, self._equals_left = high << _LOW_BITS | low, 0

    @staticmethod
    def _kth(parts: Iterator[Tensor], k: int) -> tuple[int, int]:
        """The k-th largest number, and how many of the k largest equal it."""
        counts = torch.zeros(1 << _LOW_BITS, dtype=torch.int64, device="cpu")
        for part in parts:
            counts += torch.bincount(part.cpu(), minlength=len(counts))
        at_least = counts.flip(0).cumsum(0).flip(0)
        number = int((at_least >= k).sum()) - 1
        return number, k - int(at_least[number] - counts[number])

    def __call__(self, delta: Tensor, row: int) -> Tensor:
        """Tiles come in order. Of the values at the limit, the first ones are kept."""
        self._equals_left = self._equals_left if row else self._equals
        sizes = _sizes(delta).view(-1)
        kept, equal = sizes > self._least, (sizes == self._least).nonzero().view(-1)[: self._equals_left]
        kept[equal] = True
        self._equals_left -= len(equal)
        return delta * kept.view(delta.shape)


def combiner(
    edit: Combine, deltas: Sequence[Delta], scan: Scan, index: int, rows: int, columns: int
) -> Callable[[Tensor, int], None]:
    """For matrix `index` of its tensor. Rows that the base lacks get the plain mean."""
    old_rows = rows if edit.old_rows is None else min(rows, edit.old_rows)

    def largest(delta: Delta) -> _Largest:
        def changes() -> Iterator[Tensor]:
            return (delta(tile, row)[: old_rows - row] for tile, row in scan() if row < old_rows)

        return _Largest(changes, int(edit.density * (old_rows * columns)))

    prune = [largest(delta) for delta in deltas] if edit.method == "ties" and edit.density < 1 else []

    def join(changes: list[Tensor], row: int) -> Tensor:
        if prune:
            changes = [keep(change, row) for keep, change in zip(prune, changes, strict=True)]
        if edit.method == "dare":
            start, count = (index * rows + row) * columns, changes[0].numel()
            masks = [dare_mask(edit.seed, branch.adapter, start, count, edit.density) for branch in edit.branches]
            changes = [
                one * mask.view(one.shape).to(one.device) / edit.density
                for one, mask in zip(changes, masks, strict=True)
            ]
        stack = torch.stack(changes)
        weighted = stack * stack.new_tensor([branch.weight for branch in edit.branches])[:, None, None]
        if edit.method != "ties":
            return weighted.sum(0) / edit.count
        agrees = torch.where(stack.sum(0) >= 0, stack > 0, stack < 0)
        return (weighted * agrees).sum(0) / agrees.sum(0).clamp(min=1)

    def apply(tile: Tensor, row: int) -> None:
        changes, old = [delta(tile, row) for delta in deltas], max(0, old_rows - row)
        if old:
            tile[:old] += join([change[:old] for change in changes], row)
        if old < len(tile):
            tile[old:] += torch.stack([change[old:] for change in changes]).mean(0)

    return apply
