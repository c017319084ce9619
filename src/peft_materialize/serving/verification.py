"""`verify --url`: does a server compute what the merge in a folder was trained to? Any vLLM server can be asked."""

import dataclasses
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from ..adapters.record import Sample
from ..architecture.quiet import using_peft
from ..checkpoints.base import open_base
from ..checkpoints.loading import load_model
from ..checks.logits import reference_samples
from ..checks.sampling import at_ids, listed_kl, log_probabilities
from ..checks.trainer_record import in_precision, record_for
from ..checks.verification import Verification, describe_logits
from ..checks.verify import original_merge, verify_folder
from ..errors import CheckFailed, MaterializeError, library_errors
from ..kernels.precision import exact_arithmetic
from ..manifest import LogitReport, MergeManifest, read_manifest
from ..operations.adapter_merge import AdapterMerge
from ..options.declaration import parse_options
from ..options.recipe import OPTIONS
from ..progress import Progress
from ..sources.location import LocalFolder
from .client import Client, parse_url

_LISTED = 20  # the most log-probabilities that vLLM gives for a position, unless it is told otherwise
_NOISE = 1e-10
# The server and the trainer are each noisy in their own way, and a few positions make up most of the KL.
_NOISE_MARGIN = 5


def verify_server(folder: Path, url: str, logits: bool, options: dict[str, Any], progress: Progress) -> Verification:
    """The checks of `verify_folder`, and then the server's."""
    given = {name: options[name] for name in parse_options(OPTIONS, options)}
    client = Client(parse_url(url, "--url"))
    model = client.models()[0]  # a wrong URL is refused before the slow steps
    found = verify_folder(folder, logits, given if logits else {"workers": given.get("workers")}, progress)
    if not isinstance(manifest := read_manifest(folder), MergeManifest) or not manifest.adapters:
        raise MaterializeError(f"{folder} is not the merge of an adapter, so it has no reference", "drop --url")
    merge = original_merge(manifest, given, progress)
    return dataclasses.replace(found, server=msgspec.to_builtins(_check(folder, merge, client, model)))


def _check(folder: Path, merge: AdapterMerge, client: Client, model: dict[str, Any]) -> LogitReport:
    samples, reference = reference_samples(folder, merge)
    if any(len(sample.ids) != len(sample.tokens) for sample in samples):
        raise MaterializeError(f"{folder} does not generate text, so its server cannot be checked", "use --logits")
    merge.progress.on_stage("asking the server", 0)
    _check_tokenizer(client, model, samples, merge)
    answers = [_ask(client, model, sample) for sample in samples]
    samples, served = [sample for sample, _ in answers], _joined(rows for _, rows in answers)
    on, off = _joined(sample.on for sample in samples), _joined(sample.off for sample in samples)
    kl, base_kl, tolerance = listed_kl(on, served), listed_kl(on, off), merge.recipe.tolerance
    top1, base_top1 = (
        sum(_best(row) == _best(ours) for row, ours in zip(rows, on, strict=True)) / len(on) for rows in (served, off)
    )
    report = LogitReport(
        kl, base_kl, kl / base_kl if base_kl > _NOISE else None, top1, base_top1, len(on), tolerance,
        conclusive=base_kl > _NOISE and kl <= tolerance * base_kl, reference=reference,
    )  # fmt: skip
    if report.conclusive:
        return report
    if not kl <= tolerance * base_kl + _NOISE_MARGIN * _noise(folder, merge, samples) + _NOISE:
        raise CheckFailed(
            f"{client.url} does not serve the model in {folder}: {describe_logits(report)}", _hint(client, merge)
        )
    warning = (
        "the check of the server proves nothing: on these prompts, the adapter changes little more than computing in "
        "16 bits does. Pass --prompts with text like the training data"
    )
    if merge.recipe.strict:
        raise CheckFailed(warning, "or drop --strict to accept that")
    merge.progress.on_warning(warning)
    return report


def _joined(parts: Iterable[list[list[float]]]) -> list[list[float]]:
    return [row for rows in parts for row in rows]


def _best(row: list[float]) -> int | None:
    return row.index(max(row)) if row else None


def _check_tokenizer(client: Client, model: dict[str, Any], samples: list[Sample], merge: AdapterMerge) -> None:
    layout = merge.bindings[-1].layout
    size = layout.shapes[f"{layout.input_embedding}.weight"][0]
    for sample in (sample for sample in samples if sample.text):
        tokens = client.call("/tokenize", {"model": model["id"], "prompt": sample.text})[0].get("tokens", [])
        if [token for token in tokens if token < size][: len(sample.tokens)] != sample.tokens:
            raise CheckFailed(
                f"{client.url} has another tokenizer: it has other tokens for {sample.text!r:.60}",
                "start the server on the merged folder, or with materialize serve",
            )


def _ask(client: Client, model: dict[str, Any], sample: Sample) -> tuple[Sample, list[list[float]]]:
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
        raise CheckFailed(error.message, "the server lacks the merge's new tokens: start it on this merge") from error
    with library_errors(f"{client.url} gave no log-probabilities of the prompt", "only vLLM's server can be checked"):
        rows = [
            {int(token): float(entry["logprob"]) for token, entry in row.items()}
            for row in answer["choices"][0]["prompt_logprobs"][1:]
        ]
    ids = [[token for token in listed if token in row] for listed, row in zip(sample.ids, rows, strict=False)]

    def narrowed(values: list[list[float]]) -> list[list[float]]:
        return [
            [row[listed.index(i)] for i in kept] for kept, listed, row in zip(ids, sample.ids, values, strict=False)
        ]

    served = [[row[token] for token in kept] for kept, row in zip(ids, rows, strict=True)]
    return Sample(sample.text, sample.tokens, ids, narrowed(sample.on), narrowed(sample.off)), served


def _noise(folder: Path, merge: AdapterMerge, samples: list[Sample]) -> float:
    """The KL that low precision alone causes in this model. It is measured only if the first comparison fails."""
    output, record = open_base(LocalFolder(folder)), record_for(merge)

    def run(model: Any) -> list[list[float]]:
        return _joined(at_ids(log_probabilities(model, one.tokens)[: len(one.ids)], one.ids) for one in samples)

    merge.progress.on_stage("measuring the noise of 16 bits", 0)
    with using_peft(), exact_arithmetic(), library_errors(f"cannot run {folder}", "check its hashes alone"):
        model = load_model(output, output.config, merge.recipe).eval()
        exact = run(model)
        return listed_kl(
            exact, run(in_precision(model, "int8" if record and record.precision == "int8" else "bfloat16"))
        )


def _hint(client: Client, merge: AdapterMerge) -> str:
    with suppress(MaterializeError):
        if (served := client.status().served).key != merge.key:
            return f"it holds {served.model or ' + '.join([served.base, *served.adapters])}, under another key"
    return (
        "if it was started on this merge and verify --logits passes, vLLM loads it otherwise than transformers does, "
        "as with an untied head that it ignores"
    )
