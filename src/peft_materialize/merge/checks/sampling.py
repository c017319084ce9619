"""Running a model on a few prompts, in the same way in the trainer and in the check."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import torch

from peft_materialize.merge.inputs.adapters.record import Sample, encode
from peft_materialize.merge.manifest import LogitReport

from .prompts import PROMPTS

NOISE = 1e-10  # below this KL, two models differ by no more than the order of fp32 additions
_LISTED = 8
_TOKENS_A_PASS = 256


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


def logits_of(model: Any, prompts: Sequence[list[int]]) -> Iterator[torch.Tensor]:
    """Each prompt's row for each position, or one for a classifier. An encoder's hidden states stand in for logits.

    A model that reads its layers from disk for each pass takes several prompts at once. It is causal, so padding at
    the end changes nothing.
    """
    for batch in _batches(prompts, _TOKENS_A_PASS if getattr(model, "reads_layers_from_disk", False) else 0):
        longest = max(map(len, batch))
        padded = [tokens + tokens[-1:] * (longest - len(tokens)) for tokens in batch]
        ids = torch.tensor(padded, device=next(model.parameters()).device)
        output = model(input_ids=ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}))
        logits = output.logits if "logits" in output else output[0]
        if logits.shape[-1] == 1:  # a reward model's score, as the chance of one of two outcomes
            logits = torch.cat([logits, torch.zeros_like(logits)], -1)
        for tokens, rows in zip(batch, logits, strict=True):
            yield rows.reshape(-1, rows.shape[-1])[: len(tokens) if len(batch) > 1 else None].cpu()


def _batches(prompts: Sequence[list[int]], most_tokens: int) -> Iterator[list[list[int]]]:
    batch: list[list[int]] = []
    for tokens in prompts:
        if batch and (len(batch) + 1) * max(map(len, [*batch, tokens])) > most_tokens:
            yield batch
            batch = []
        batch.append(tokens)
    yield from filter(None, [batch])


def log_probabilities(model: Any, tokens: list[int]) -> torch.Tensor:
    [logits] = logits_of(model, [tokens])
    return logits.double().log_softmax(-1)


def sample_of(text: str | None, tokens: list[int], on: torch.Tensor, off: torch.Tensor) -> Sample:
    """Keeps the likeliest ids with the adapter on, then those that it made less likely, and the prompt's next token."""
    count = min(_LISTED, on.shape[1])
    ids = []
    for position, (ours, bases) in enumerate(zip(on.topk(count)[1].tolist(), off.topk(count)[1].tolist(), strict=True)):
        following = [token for token in tokens[position + 1 : position + 2] if token < on.shape[1]]
        ids.append(list(dict.fromkeys([*ours, *bases, *following])))
    return Sample(text, tokens, ids, at_ids(on, ids), at_ids(off, ids))


def at_ids(values: torch.Tensor, ids: list[list[int]]) -> list[list[float]]:
    """Log-probabilities, from logits. JSON has no infinity, which some models give to masked tokens."""
    rows = (row.double().log_softmax(-1)[listed] for row, listed in zip(values, ids, strict=True))
    return [row.clamp(min=-1e4).tolist() for row in rows]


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


def listed_report(
    trained: list[list[float]],
    base: list[list[float]],
    output: list[list[float]],
    tolerance: float,
    conclusive: bool,
    reference: Literal["trainer", "peft"],
) -> LogitReport:
    """From each model's log-probabilities at the listed ids, of which the first is the trained model's likeliest."""
    kl, base_kl = listed_kl(trained, output), listed_kl(trained, base)
    top1, base_top1 = (sum(row[0] == max(row) for row in rows) / len(trained) for rows in (output, base))
    ratio = kl / base_kl if base_kl > NOISE else None
    return LogitReport(kl, base_kl, ratio, top1, base_top1, len(trained), tolerance, conclusive, reference)
