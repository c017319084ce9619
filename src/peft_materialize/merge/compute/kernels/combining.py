"""`--combine`: joins the changes δᵢ that N adapters, with weights wᵢ, make to one matrix.

mean   Σ wᵢ·δᵢ / N
dare   the mean, after each value of δᵢ is kept with probability `density` and divided by it
ties   each δᵢ keeps its largest values, the sign of their sum wins, and the wᵢ·δᵢ of that sign are averaged
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from peft_materialize.merge.compute.edits import Combine

# Returns one adapter's change to a tile, given the tile and the index of its first row.
Delta = Callable[[Tensor, int], Tensor]
# Starts a pass over a matrix, which yields each tile with the index of its first row.
Scan = Callable[[], Iterator[tuple[Tensor, int]]]
_HALF_BITS = 16  # of the 32 in a float


def dare_mask(seed: str, adapter: int, start: int, count: int, density: float) -> Tensor:
    """Return which values DARE keeps, for `count` values of the flattened tensor from `start` on.

    Each value's fate depends only on its position, so the size of the tiles does not change the result.
    """
    adapter_seed = int.from_bytes(hashlib.sha256(f"{adapter} {seed}".encode()).digest())
    generator = np.random.Generator(np.random.PCG64(adapter_seed).advance(start))
    return torch.from_numpy(generator.random(count) < density)


def _magnitude_bits(delta: Tensor) -> Tensor:
    """Return the bits of each absolute value as a flat int32 tensor. They sort as the magnitudes do."""
    return delta.abs().float().view(torch.int32).view(-1)


def _kth_largest(parts: Iterator[Tensor], k: int) -> tuple[int, int]:
    """Return the k-th largest of some 16-bit numbers, and how many of the k largest are equal to it."""
    counts = torch.zeros(1 << _HALF_BITS, dtype=torch.int64, device="cpu")
    for part in parts:
        counts += torch.bincount(part.cpu(), minlength=len(counts))
    count_at_least = counts.flip(0).cumsum(0).flip(0)
    number = int((count_at_least >= k).sum()) - 1
    count_above = int(count_at_least[number] - counts[number])
    return number, k - count_above


class _TopK:
    """Keeps exactly the k largest values of a change, without ever holding the whole change.

    It finds the threshold by a radix select. One pass counts the upper halves of the magnitudes' bits, and a second
    counts the lower halves of those that are still candidates.
    """

    def __init__(self, tiles: Callable[[], Iterator[Tensor]], k: int) -> None:
        upper_half, k = _kth_largest((_magnitude_bits(tile) >> _HALF_BITS for tile in tiles()), k)
        candidates = (bits[(bits >> _HALF_BITS) == upper_half] for bits in map(_magnitude_bits, tiles()))
        lower_mask = (1 << _HALF_BITS) - 1
        lower_half, self._ties_to_keep = _kth_largest((bits & lower_mask for bits in candidates), k)
        self._threshold = (upper_half << _HALF_BITS) | lower_half
        self._ties_left = 0

    def prune(self, delta: Tensor, row: int) -> Tensor:
        """Zero the small values of a tile. Tiles must come in order, since the first values at the threshold stay."""
        if row == 0:
            self._ties_left = self._ties_to_keep
        bits = _magnitude_bits(delta)
        kept = bits > self._threshold
        ties = (bits == self._threshold).nonzero().view(-1)[: self._ties_left]
        kept[ties] = True
        self._ties_left -= len(ties)
        return delta * kept.view(delta.shape)


def combiner(
    edit: Combine, deltas: Sequence[Delta], scan: Scan, index: int, rows: int, columns: int
) -> Callable[[Tensor, int], None]:
    """Return a function that adds the combined change to a tile of matrix `index`, given the tile's first row.

    `deltas` has one function for each branch of the edit. Rows that the base lacks, such as new tokens' embeddings,
    get the plain mean.
    """
    old_rows = rows if edit.old_rows is None else min(rows, edit.old_rows)

    def top_k_of(delta: Delta) -> _TopK:
        def tiles() -> Iterator[Tensor]:
            return (delta(tile, row)[: old_rows - row] for tile, row in scan() if row < old_rows)

        return _TopK(tiles, int(edit.density * (old_rows * columns)))

    top_ks = []
    if edit.method == "ties" and edit.density < 1:
        top_ks = [top_k_of(delta) for delta in deltas]

    def drop_and_rescale(change: Tensor, adapter: int, row: int) -> Tensor:
        start = (index * rows + row) * columns
        mask = dare_mask(edit.seed, adapter, start, change.numel(), edit.density)
        return change * mask.view(change.shape).to(change.device) / edit.density

    def join(changes: list[Tensor], row: int) -> Tensor:
        if top_ks:
            changes = [top_k.prune(change, row) for top_k, change in zip(top_ks, changes, strict=True)]
        if edit.method == "dare":
            branches = zip(changes, edit.branches, strict=True)
            changes = [drop_and_rescale(change, branch.adapter, row) for change, branch in branches]
        stack = torch.stack(changes)
        weighted = stack * stack.new_tensor([branch.weight for branch in edit.branches])[:, None, None]
        if edit.method != "ties":
            return weighted.sum(0) / edit.count
        has_winning_sign = torch.where(stack.sum(0) >= 0, stack > 0, stack < 0)
        return (weighted * has_winning_sign).sum(0) / has_winning_sign.sum(0).clamp(min=1)

    def apply(tile: Tensor, row: int) -> None:
        changes = [delta(tile, row) for delta in deltas]
        first_new = max(0, old_rows - row)  # the first row of this tile that the base lacks
        if first_new > 0:
            tile[:first_new] += join([change[:first_new] for change in changes], row)
        if first_new < len(tile):
            tile[first_new:] += torch.stack([change[first_new:] for change in changes]).mean(0)

    return apply
