"""Running a model on a few prompts, in the same way in the trainer and in the check."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..adapters.record import Sample
from .prompts import PROMPTS

_MAX_TOKENS, _LISTED = 256, 8


def encode(tokenizer: Any, text: str, size: int) -> list[int]:
    return [token for token in tokenizer(text)["input_ids"][:_MAX_TOKENS] if token < size]


def token_batches(
    tokenizer: Any, own: Sequence[str] | None, size: int, rare: Iterable[int]
) -> list[tuple[str | None, list[int]]]:
    """Each prompt's text and tokens. `size` is the embedding's, and `rare` are ids that training gave a meaning."""
    batches: list[tuple[str | None, list[int]]] = []
    if tokenizer is not None:
        batches = [(text, tokens) for text in own or PROMPTS if (tokens := encode(tokenizer, text, size))]
    if own and tokenizer is not None:
        return batches
    if len({token for _, tokens in batches for token in tokens}) < 16:  # a toy vocabulary has none of our words
        known = size if tokenizer is None else min(size, max(len(tokenizer), 16))
        drawn = torch.randint(known, (4, 24), generator=torch.Generator().manual_seed(0), device="cpu")
        batches = [(None, tokens) for tokens in drawn.tolist()]
    # Ordinary text never has added or specially trained tokens.
    return batches + ([(None, batches[0][1][:8] + sorted(rare))] if rare else [])


def log_probabilities(model: Any, tokens: list[int]) -> torch.Tensor:
    """A row for each position, or one for a classifier. An encoder's hidden states stand in for logits."""
    ids = torch.tensor([tokens], device=next(model.parameters()).device)
    output = model(input_ids=ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}))
    logits = output.logits if "logits" in output else output[0]
    if logits.shape[-1] == 1:  # a reward model's score, as the chance of one of two outcomes
        logits = torch.cat([logits, torch.zeros_like(logits)], -1)
    result: torch.Tensor = logits.reshape(-1, logits.shape[-1]).cpu().double().log_softmax(-1)
    return result


def sample_of(text: str | None, tokens: list[int], on: torch.Tensor, off: torch.Tensor) -> Sample:
    """Keeps the likeliest ids with the adapter on, then those that it made less likely, and the prompt's next token."""
    count = min(_LISTED, on.shape[1])
    ids = []
    for position, (ours, bases) in enumerate(zip(on.topk(count)[1].tolist(), off.topk(count)[1].tolist(), strict=True)):
        following = [token for token in tokens[position + 1 : position + 2] if token < on.shape[1]]
        ids.append(list(dict.fromkeys([*ours, *bases, *following])))
    return Sample(text, tokens, ids, at_ids(on, ids), at_ids(off, ids))


def at_ids(values: torch.Tensor, ids: list[list[int]]) -> list[list[float]]:
    """JSON has no infinity, which some models give to masked tokens."""
    return [row[listed].clamp(min=-1e4).tolist() for row, listed in zip(values, ids, strict=True)]


def listed_kl(reference: Iterable[Sequence[float]], other: Iterable[Sequence[float]]) -> float:
    """The mean KL over positions, between distributions over each one's listed ids and "any other"."""
    total = count = 0.0
    for ours, theirs in zip(reference, other, strict=True):
        p, q = (
            torch.tensor([*row, math.log(max(1 - sum(map(math.exp, row)), 1e-12))], dtype=torch.float64)
            for row in (ours, theirs)
        )
        total, count = total + float((p.exp() * (p - q)).sum()), count + 1
    return total / count
