"""Running a model on a few prompts, in the same way in the trainer and in the check.

A record cannot hold a whole vocabulary's logits. So each position lists a few token ids, and "listed" log-probabilities
are those of these ids. All other ids count as one.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch

from peft_materialize.merge.inputs.adapters.record import Sample, encode
from peft_materialize.merge.manifest import LogitReport

from .prompts import PROMPTS

NOISE = 1e-10  # below this KL, two models differ by no more than the order of fp32 additions
_TOP_IDS = 8  # listed at each position, for the adapter on and again for the adapter off
_TOKENS_A_PASS = 256
_FEWEST_DISTINCT_TOKENS = 16

Rows = list[list[float]]  # the listed log-probabilities of each position
Reference = Literal["trainer", "peft"]  # what a model is compared with: the trainer's record, or the live PEFT model


class Prompt(NamedTuple):
    """A prompt's tokens. It has no text if they were drawn at random."""

    text: str | None
    tokens: list[int]


def make_prompts(
    tokenizer: Any, own_texts: Sequence[str] | None, vocabulary_size: int, rare_ids: Iterable[int]
) -> list[Prompt]:
    """Tokenize the user's own texts, or else ours. `rare_ids` are tokens that training may have given a meaning."""
    prompts = []
    if tokenizer is not None:
        for text in own_texts or PROMPTS:
            tokens = encode(tokenizer, text, vocabulary_size)
            if tokens:
                prompts.append(Prompt(text, tokens))
        if own_texts:
            return prompts
    distinct_tokens = {token for prompt in prompts for token in prompt.tokens}
    if len(distinct_tokens) < _FEWEST_DISTINCT_TOKENS:  # a toy vocabulary has none of our words
        prompts = _random_prompts(tokenizer, vocabulary_size)
    rare_ids = sorted(rare_ids)
    if rare_ids:  # ordinary text never has them
        prompts.append(Prompt(None, prompts[0].tokens[:8] + rare_ids))
    return prompts


def _random_prompts(tokenizer: Any, vocabulary_size: int) -> list[Prompt]:
    id_count = vocabulary_size
    if tokenizer is not None:
        id_count = min(vocabulary_size, max(len(tokenizer), _FEWEST_DISTINCT_TOKENS))
    drawn = torch.randint(id_count, (4, 24), generator=torch.Generator().manual_seed(0), device="cpu")
    return [Prompt(None, tokens) for tokens in drawn.tolist()]


def logits_of(model: Any, prompts: Sequence[list[int]]) -> Iterator[torch.Tensor]:
    """Yield each prompt's logits on the CPU: a row for each position, or a single row for a classifier.

    An encoder's hidden states stand in for logits.
    """
    device = next(model.parameters()).device
    # A model that reads its layers from disk for each pass takes several prompts at once. It is causal, so padding at
    # the end changes nothing.
    tokens_a_pass = _TOKENS_A_PASS if getattr(model, "reads_layers_from_disk", False) else 0
    for batch in _batches(prompts, tokens_a_pass):
        longest = max(map(len, batch))
        padded = [tokens + tokens[-1:] * (longest - len(tokens)) for tokens in batch]
        logits = _forward(model, torch.tensor(padded, device=device))
        for tokens, rows in zip(batch, logits, strict=True):
            rows = rows.reshape(-1, rows.shape[-1])
            if len(batch) > 1:
                rows = rows[: len(tokens)]
            yield rows.cpu()


def _forward(model: Any, ids: torch.Tensor) -> torch.Tensor:
    inputs = {"input_ids": ids}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    output = model(**inputs)
    logits: torch.Tensor = output.logits if "logits" in output else output[0]
    if logits.shape[-1] == 1:  # a reward model's score, as the chance of one of two outcomes
        logits = torch.cat([logits, torch.zeros_like(logits)], -1)
    return logits


def _batches(prompts: Sequence[list[int]], most_tokens: int) -> Iterator[list[list[int]]]:
    """Group neighbouring prompts, so that a padded batch has at most `most_tokens`, or a single prompt."""
    batch: list[list[int]] = []
    for tokens in prompts:
        padded_size = (len(batch) + 1) * max(map(len, [*batch, tokens]))
        if batch and padded_size > most_tokens:
            yield batch
            batch = []
        batch.append(tokens)
    if batch:
        yield batch


def sample_of(prompt: Prompt, on: torch.Tensor, off: torch.Tensor) -> Sample:
    """Reduce a prompt's logits with the adapter on and off to a sample.

    Each position lists the likeliest ids with the adapter on, then those with it off, and the prompt's next token.
    """
    vocabulary_size = on.shape[1]
    count = min(_TOP_IDS, vocabulary_size)
    likeliest_on = on.topk(count).indices.tolist()
    likeliest_off = off.topk(count).indices.tolist()
    ids = []
    for position in range(len(on)):
        following = [token for token in prompt.tokens[position + 1 : position + 2] if token < vocabulary_size]
        ids.append(list(dict.fromkeys([*likeliest_on[position], *likeliest_off[position], *following])))
    return Sample(prompt.text, prompt.tokens, ids, at_ids(on, ids), at_ids(off, ids))


def at_ids(logits: torch.Tensor, ids: list[list[int]]) -> Rows:
    """Return the log-probabilities of each position's listed ids."""
    rows = []
    for position_logits, listed in zip(logits, ids, strict=True):
        log_probabilities = position_logits.double().log_softmax(-1)[listed]
        rows.append(log_probabilities.clamp(min=-1e4).tolist())  # JSON has no infinity, which masked tokens may get
    return rows


def listed_kl(reference: Iterable[Sequence[float]], other: Iterable[Sequence[float]]) -> float:
    """Return KL(reference ‖ other), averaged over positions."""
    divergences = []
    for reference_row, other_row in zip(reference, other, strict=True):
        log_p = _with_the_rest(reference_row)
        log_q = _with_the_rest(other_row)
        divergences.append(float((log_p.exp() * (log_p - log_q)).sum()))
    return sum(divergences) / len(divergences)


def _with_the_rest(row: Sequence[float]) -> torch.Tensor:
    """Append the log-probability of all the ids that are not listed."""
    rest = max(1 - sum(map(math.exp, row)), 1e-12)
    return torch.tensor([*row, math.log(rest)], dtype=torch.float64)


def kl_ratio(kl: float, base_kl: float) -> float | None:
    """Return a model's KL as a share of the base's, or None if the base is no further off than fp32's noise."""
    return kl / base_kl if base_kl > NOISE else None


def listed_report(
    trained: Rows, base: Rows, output: Rows, tolerance: float, conclusive: bool, reference: Reference
) -> LogitReport:
    """Compare the output and the base with the trained model, whose likeliest id is listed first at each position."""
    kl = listed_kl(trained, output)
    base_kl = listed_kl(trained, base)
    top1 = _share_with_first_on_top(output)
    base_top1 = _share_with_first_on_top(base)
    return LogitReport(
        kl, base_kl, kl_ratio(kl, base_kl), top1, base_top1, len(trained), tolerance, conclusive, reference
    )


def _share_with_first_on_top(rows: Rows) -> float:
    return sum(row[0] == max(row) for row in rows) / len(rows)
