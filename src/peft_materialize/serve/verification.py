"""Does a server compute what was trained? For `verify --url`, and for each served row of a sweep that has a record."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import msgspec

from peft_materialize.common.errors import Cancelled, MaterializeError, library_errors
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.location import LocalFolder
from peft_materialize.common.options.declaration import parse_options
from peft_materialize.common.options.recipe import OPTIONS
from peft_materialize.common.progress import Progress
from peft_materialize.formats.architecture.quiet import using_peft
from peft_materialize.merge.cache.entries import remove_entry
from peft_materialize.merge.checks.logits import reference_samples
from peft_materialize.merge.checks.memory import check_fits_in_memory
from peft_materialize.merge.checks.sampling import at_ids, listed_kl, log_probabilities
from peft_materialize.merge.checks.trainer_record import in_precision, record_for
from peft_materialize.merge.checks.verification import Verification, describe_logits
from peft_materialize.merge.checks.verify import original_merge, verify_folder
from peft_materialize.merge.compute.kernels.precision import exact_arithmetic
from peft_materialize.merge.inputs.adapters.record import Sample
from peft_materialize.merge.inputs.base import open_base
from peft_materialize.merge.inputs.loading import load_model
from peft_materialize.merge.manifest import LogitReport, MergeManifest, read_manifest
from peft_materialize.merge.pipeline import held_in_cache
from peft_materialize.merge.planning.adapter_merge import AdapterMerge

from .client import Client, parse_url
from .probing import Comparison, OtherTokens, Rows, compare_server, generates_text, joined
from .refusals import Unreachable

_OTHER_TOKENS_HINT = "start the server on the merged folder, or with materialize serve"


def verify_server(folder: Path, url: str, logits: bool, options: dict[str, Any], progress: Progress) -> Verification:
    """The checks of `verify_folder`, and then the server's."""
    given = {name: options[name] for name in parse_options(OPTIONS, options)}
    client = Client(parse_url(url, "--url"))
    client.models()  # a wrong URL is refused before the slow steps
    of_folder = given if logits else {name: given.get(name) for name in ("workers", "strict", "accept")}
    verified = verify_folder(folder, logits, of_folder, progress)
    if not isinstance(manifest := read_manifest(folder), MergeManifest) or not manifest.adapters:
        raise MaterializeError(f"{folder} is not the merge of an adapter, so it has no reference", "drop --url")
    merge = original_merge(manifest, given, progress)
    report, found = _check(folder, merge, client)
    progress.report(findings := merge.recipe.policy.enforce([*verified.findings, *found]))
    return dataclasses.replace(verified, server=msgspec.to_builtins(report), findings=findings)


def _check(folder: Path, merge: AdapterMerge, client: Client) -> tuple[LogitReport | None, list[Finding]]:
    samples, reference = reference_samples(folder, merge)
    if not generates_text(samples):
        raise MaterializeError(f"{folder} does not generate text, so its server cannot be checked", "use --logits")
    try:
        comparison = _compare(client, merge, samples, reference)
    except OtherTokens as error:
        return None, [finding("server-differs", error.message, _OTHER_TOKENS_HINT)]
    if (report := comparison.report).conclusive:
        return report, []
    if not comparison.is_within(_noise(folder, merge, comparison.samples)):
        message = f"{client.url} does not serve the model in {folder}: {describe_logits(report)}"
        return report, [finding("server-differs", message, _hint(client, merge.key))]
    message = (
        "the check of the server proves nothing: on these prompts, the adapter changes little more than computing in "
        "16 bits does"
    )
    return report, [finding("server-check-inconclusive", message)]


class RecordCheck:
    """For the checkpoints of one sweep. It costs a few requests, unless the noise has to be measured."""

    def __init__(self) -> None:
        # Of the last checkpoint that it was measured on. The others of a run have about the same, and measuring means
        # writing and running the model. So it may pass another checkpoint, though only its own noise fails one.
        self._noise = 0.0

    def findings(self, client: Client, merge: AdapterMerge, is_quantized: bool) -> list[Finding]:
        if not (record := record_for(merge)) or not generates_text(record.samples):
            return []
        label = merge.labels[-1]
        try:
            comparison = _compare(client, merge, record.samples, "trainer")
            if self._passes(comparison, merge, is_quantized):
                return []
        except OtherTokens as error:
            return [finding("server-differs", error.message, "drop vLLM's --tokenizer")]
        except (Cancelled, Unreachable):
            raise
        except MaterializeError as error:
            message = f"the server could not be checked against the trainer's record of {label}: {error.message}"
            return [finding("server-check-inconclusive", message, "run verify --url, which says more")]
        message = f"the server does not compute what {label} was trained to: {describe_logits(comparison.report)}"
        if is_quantized:
            return [finding("server-check-inconclusive", f"{message}. It is quantized", "serve it as floats to tell")]
        return [finding("server-differs", message)]

    def _passes(self, comparison: Comparison, merge: AdapterMerge, is_quantized: bool) -> bool:
        if not comparison.is_within(self._noise) and not is_quantized:
            check_fits_in_memory(merge)
            with _as_folder(merge) as folder:
                self._noise = _noise(folder, merge, comparison.samples)
        return comparison.is_within(self._noise)


@contextmanager
def _as_folder(merge: AdapterMerge) -> Iterator[Path]:
    """An entry of the cache. It is removed again, unless it was there before."""
    result = None
    try:
        with held_in_cache(merge) as result:
            assert result.path
            yield result.path
    finally:
        if result and not result.cached:
            remove_entry(merge.key)


def _compare(
    client: Client, merge: AdapterMerge, samples: list[Sample], reference: Literal["trainer", "peft"]
) -> Comparison:
    merge.progress.on_stage("asking the server", 0)
    layout = merge.bindings[-1].layout
    vocabulary = layout.shapes[f"{layout.input_embedding}.weight"][0]
    return compare_server(client, samples, reference, merge.recipe.tolerance, vocabulary)


def _noise(folder: Path, merge: AdapterMerge, samples: list[Sample]) -> float:
    """The KL that low precision alone causes in this model. It is measured only if the first comparison fails."""
    output, record = open_base(LocalFolder(folder)), record_for(merge)

    def run(model: Any) -> Rows:
        return joined(at_ids(log_probabilities(model, one.tokens)[: len(one.ids)], one.ids) for one in samples)

    merge.progress.on_stage("measuring the noise of 16 bits", 0)
    with using_peft(), exact_arithmetic(), library_errors(f"cannot run {folder}", "check its hashes alone"):
        model = load_model(output, output.config, merge.recipe).eval()
        exact = run(model)
        return listed_kl(
            exact, run(in_precision(model, "int8" if record and record.precision == "int8" else "bfloat16"))
        )


def _hint(client: Client, key: str) -> str:
    with suppress(MaterializeError):
        if (served := client.status().served).key != key:
            return f"it holds {served.label}, under another key"
    return (
        "if it was started on this merge and verify --logits passes, vLLM loads it otherwise than transformers does, "
        "as with an untied head that it ignores"
    )
