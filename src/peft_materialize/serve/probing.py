"""Asking a server for its log-probabilities of a few prompts, and judging them against the trained model's."""

from dataclasses import dataclass
from typing import Any

from peft_materialize.common.errors import MaterializeError, library_errors
from peft_materialize.merge.checks.sampling import NOISE, Reference, Rows, kl_ratio, listed_kl
from peft_materialize.merge.inputs.adapters.record import Sample
from peft_materialize.merge.manifest import LogitReport

from .client import Client

_MAX_LOGPROBS = 20  # the most that vLLM gives for a position, unless it is told otherwise
# The server and the trainer are each noisy in their own way, and a few positions make up most of the KL.
_NOISE_MARGIN = 5

_TopIds = dict[int, float]  # the log-probabilities that a server lists for one position, by token id


class OtherTokens(MaterializeError):
    """The server's tokenizer or vocabulary is not the trained model's."""


@dataclass(frozen=True)
class Comparison:
    """How a server's log-probabilities compare with the trained model's."""

    report: LogitReport
    samples: list[Sample]  # with only the ids that the server listed too

    def is_within(self, noise: float) -> bool:
        """Return whether the tolerance and `noise`, the KL that low precision causes, explain the difference."""
        return self.report.kl <= self.report.tolerance * self.report.base_kl + _NOISE_MARGIN * noise + NOISE


def compare_server(
    client: Client, samples: list[Sample], reference: Reference, tolerance: float, vocabulary_size: int
) -> Comparison:
    """Send the server each sample's prompt, and compare its answers. Raise `OtherTokens` if it tokenizes otherwise."""
    model = client.models()[-1]
    for sample in samples:
        if sample.text:
            _check_tokens(client, model, sample, vocabulary_size)

    shared_samples = []
    served: Rows = []
    for sample in samples:
        top_ids = _ask_for_top_ids(client, model, sample.tokens)
        shared = _keep_only_listed_ids(sample, top_ids)
        shared_samples.append(shared)
        for ids, listed in zip(shared.ids, top_ids, strict=True):
            served.append([listed[token] for token in ids])

    trained = [row for sample in shared_samples for row in sample.on]
    base = [row for sample in shared_samples for row in sample.off]
    kl = listed_kl(trained, served)
    base_kl = listed_kl(trained, base)
    report = LogitReport(
        kl=kl,
        base_kl=base_kl,
        kl_ratio=kl_ratio(kl, base_kl),
        top1_agreement=_top1_agreement(trained, served),
        base_top1_agreement=_top1_agreement(trained, base),
        positions=len(trained),
        tolerance=tolerance,
        conclusive=base_kl > NOISE and kl <= tolerance * base_kl,
        reference=reference,
    )
    return Comparison(report, shared_samples)


def generates_text(samples: list[Sample]) -> bool:
    """Return whether the samples have a row for each token. A classifier's have one for the whole prompt."""
    return all(len(sample.ids) == len(sample.tokens) for sample in samples)


def _check_tokens(client: Client, model: dict[str, Any], sample: Sample, vocabulary_size: int) -> None:
    answer, _ = client.call("/tokenize", {"model": model["id"], "prompt": sample.text})
    tokens = [token for token in answer.get("tokens", []) if token < vocabulary_size]  # as a sample holds them
    if tokens[: len(sample.tokens)] != sample.tokens:
        raise OtherTokens(f"{client.url} has another tokenizer: it has other tokens for {sample.text!r:.60}")


def _ask_for_top_ids(client: Client, model: dict[str, Any], tokens: list[int]) -> list[_TopIds]:
    """Return the server's likeliest next tokens after each position, as far as its context reaches."""
    prompt = [*tokens, tokens[0]]  # one token more, so that the last position is scored too
    if model.get("max_model_len"):
        prompt = prompt[: model["max_model_len"] - 1]
    question = {"model": model["id"], "prompt": prompt, "max_tokens": 1, "prompt_logprobs": _MAX_LOGPROBS}
    try:
        answer, _ = client.call("/v1/completions", question)
    except MaterializeError as error:
        if "vocabulary" not in error.message:
            raise
        raise OtherTokens(f"{client.url} lacks the merge's new tokens: {error.message}") from error
    with library_errors(f"{client.url} gave no log-probabilities of the prompt", "only vLLM's server can be checked"):
        positions = answer["choices"][0]["prompt_logprobs"][1:]
        return [{int(token): float(entry["logprob"]) for token, entry in listed.items()} for listed in positions]


def _keep_only_listed_ids(sample: Sample, top_ids: list[_TopIds]) -> Sample:
    """Return the sample with only the ids that the server lists too. The others then count as one, on both sides."""
    shared = Sample(sample.text, sample.tokens, ids=[], on=[], off=[])
    for ids, on, off, listed in zip(sample.ids, sample.on, sample.off, top_ids, strict=False):
        kept = [index for index, token in enumerate(ids) if token in listed]
        shared.ids.append([ids[index] for index in kept])
        shared.on.append([on[index] for index in kept])
        shared.off.append([off[index] for index in kept])
    return shared


def _top1_agreement(reference: Rows, other: Rows) -> float:
    agreeing = sum(_argmax(first) == _argmax(second) for first, second in zip(reference, other, strict=True))
    return agreeing / len(reference)


def _argmax(row: list[float]) -> int | None:
    return row.index(max(row)) if row else None
