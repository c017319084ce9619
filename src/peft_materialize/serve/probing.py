"""Asking a server for its log-probabilities of a few prompts, and judging them against the trained model's."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from peft_materialize.common.errors import MaterializeError, library_errors
from peft_materialize.merge.checks.sampling import NOISE, listed_kl
from peft_materialize.merge.inputs.adapters.record import Sample
from peft_materialize.merge.manifest import LogitReport

from .client import Client

_LISTED = 20  # the most log-probabilities that vLLM gives for a position, unless it is told otherwise
# The server and the trainer are each noisy in their own way, and a few positions make up most of the KL.
_NOISE_MARGIN = 5

Rows = list[list[float]]


class OtherTokens(MaterializeError):
    """The server's tokenizer or vocabulary is not the trained model's."""


@dataclass(frozen=True)
class Comparison:
    report: LogitReport
    samples: list[Sample]  # with only the ids that the server listed too

    def is_within(self, noise: float) -> bool:
        """`noise` is the KL that computing in 16 bits causes in this model."""
        return self.report.kl <= self.report.tolerance * self.report.base_kl + _NOISE_MARGIN * noise + NOISE


def compare_server(
    client: Client, samples: list[Sample], reference: Literal["trainer", "peft"], tolerance: float, vocabulary: int
) -> Comparison:
    """`vocabulary` is the number of the embedding's rows. The samples hold no token beyond it."""
    model = client.models()[-1]
    for sample in (sample for sample in samples if sample.text):
        tokens = client.call("/tokenize", {"model": model["id"], "prompt": sample.text})[0].get("tokens", [])
        if [token for token in tokens if token < vocabulary][: len(sample.tokens)] != sample.tokens:
            raise OtherTokens(f"{client.url} has another tokenizer: it has other tokens for {sample.text!r:.60}")
    answers = [_ask(client, model, sample) for sample in samples]
    samples, served = [sample for sample, _ in answers], joined(rows for _, rows in answers)
    on, off = joined(sample.on for sample in samples), joined(sample.off for sample in samples)
    kl, base_kl = listed_kl(on, served), listed_kl(on, off)
    top1, base_top1 = (
        sum(_best(row) == _best(ours) for row, ours in zip(rows, on, strict=True)) / len(on) for rows in (served, off)
    )
    report = LogitReport(
        kl, base_kl, kl / base_kl if base_kl > NOISE else None, top1, base_top1, len(on), tolerance,
        conclusive=base_kl > NOISE and kl <= tolerance * base_kl, reference=reference,
    )  # fmt: skip
    return Comparison(report, samples)


def generates_text(samples: list[Sample]) -> bool:
    """A classifier has one row for a prompt, and not one for each of its tokens."""
    return all(len(sample.ids) == len(sample.tokens) for sample in samples)


def joined(parts: Iterable[Rows]) -> Rows:
    return [row for rows in parts for row in rows]


def _best(row: list[float]) -> int | None:
    return row.index(max(row)) if row else None


def _ask(client: Client, model: dict[str, Any], sample: Sample) -> tuple[Sample, Rows]:
    """The sample with only the ids that the server lists too, and the server's log-probabilities of them.

    The other ids then count as one, on both sides. The prompt gets a token more, so that its last position is scored.
    """
    prompt = [*sample.tokens, sample.tokens[0]][: (model.get("max_model_len") or 1 << 30) - 1]
    question = {"model": model["id"], "prompt": prompt, "max_tokens": 1, "prompt_logprobs": _LISTED}
    try:
        answer = client.call("/v1/completions", question)[0]
    except MaterializeError as error:
        if "vocabulary" not in error.message:
            raise
        raise OtherTokens(f"{client.url} lacks the merge's new tokens: {error.message}") from error
    with library_errors(f"{client.url} gave no log-probabilities of the prompt", "only vLLM's server can be checked"):
        rows = [
            {int(token): float(entry["logprob"]) for token, entry in row.items()}
            for row in answer["choices"][0]["prompt_logprobs"][1:]
        ]
    ids = [[token for token in listed if token in row] for listed, row in zip(sample.ids, rows, strict=False)]

    def narrowed(values: Rows) -> Rows:
        return [
            [row[listed.index(i)] for i in kept] for kept, listed, row in zip(ids, sample.ids, values, strict=False)
        ]

    served = [[row[token] for token in kept] for kept, row in zip(ids, rows, strict=True)]
    return Sample(sample.text, sample.tokens, ids, narrowed(sample.on), narrowed(sample.off)), served
