"""Does a server compute what was trained? For `verify --url`, and for each served row of a sweep that has a record."""

import dataclasses
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from peft_materialize.common.errors import Cancelled, MaterializeError
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.options.declaration import parse_options
from peft_materialize.common.options.recipe import OPTIONS
from peft_materialize.common.progress import Progress
from peft_materialize.merge.checks.logits import reference_samples
from peft_materialize.merge.checks.sampling import Reference
from peft_materialize.merge.checks.trainer_record import record_for
from peft_materialize.merge.checks.verification import Verification, describe_logits
from peft_materialize.merge.checks.verify import original_merge, verify_folder
from peft_materialize.merge.inputs.adapters.record import Sample
from peft_materialize.merge.manifest import LogitReport, MergeManifest, read_manifest
from peft_materialize.merge.planning.adapter_merge import AdapterMerge

from .client import Client, parse_url
from .noise import measure_noise
from .probing import Comparison, OtherTokens, compare_server, generates_text
from .refusals import Unreachable

# The checkpoints of a run have about the same noise, and none has this many times another's.
_NOISE_SPREAD = 4
# Stands in where the noise cannot be measured. It is far above what 16 bits cause in a working model.
_LARGEST_NOISE = 0.02


def verify_server(folder: Path, url: str, logits: bool, options: dict[str, Any], progress: Progress) -> Verification:
    """Run the checks of `verify_folder`, and then compare the server at `url` with the folder's trained model."""
    given = {name: options[name] for name in parse_options(OPTIONS, options)}
    client = Client(parse_url(url, "--url"))
    client.models()  # a wrong URL is refused before the slow steps
    folder_options = given if logits else {name: given.get(name) for name in ("workers", "strict", "accept")}
    verified = verify_folder(folder, logits, folder_options, progress)
    manifest = read_manifest(folder)
    if not isinstance(manifest, MergeManifest) or not manifest.adapters:
        raise MaterializeError(f"{folder} is not the merge of an adapter, so it has no reference", "drop --url")
    merge = original_merge(manifest, given, progress)
    report, of_server = _check_server(folder, merge, client)
    findings = merge.recipe.policy.enforce([*verified.findings, *of_server])
    progress.report(findings)
    return dataclasses.replace(verified, server=msgspec.to_builtins(report), findings=findings)


def _check_server(folder: Path, merge: AdapterMerge, client: Client) -> tuple[LogitReport | None, list[Finding]]:
    samples, reference = reference_samples(folder, merge)
    if not generates_text(samples):
        raise MaterializeError(f"{folder} does not generate text, so its server cannot be checked", "use --logits")
    try:
        comparison = _compare(client, merge, samples, reference)
    except OtherTokens as error:
        hint = "start the server on the merged folder, or with materialize serve"
        return None, [finding("server-differs", error.message, hint)]
    report = comparison.report
    if report.conclusive:
        return report, []
    if not comparison.is_within(measure_noise(merge, comparison.samples)):
        message = f"{client.url} does not serve the model in {folder}: {describe_logits(report)}"
        return report, [finding("server-differs", message, _hint_for_difference(client, merge.key))]
    message = (
        "the check of the server proves nothing: on these prompts, the adapter changes little more than computing in "
        "low precision does"
    )
    return report, [finding("server-check-inconclusive", message)]


class RecordCheck:
    """Compares a sweep's servers with the record of each checkpoint. The sweep's jobs share one.

    A check costs a few requests. A faint change also needs the model's noise, which is measured once for the sweep.
    """

    def __init__(self) -> None:
        self._noise: float | None = None
        self._measuring = threading.Lock()

    def findings(self, client: Client, merge: AdapterMerge, is_quantized: bool) -> list[Finding]:
        """Return what is wrong with the server, which holds this merge. `is_quantized` is what vLLM says of itself."""
        record = record_for(merge)
        if record is None or not generates_text(record.samples):
            return []
        label = merge.labels[-1]
        # We can measure the error of our own FP8, and not that of vLLM's --quantization or of a quantized base.
        has_known_noise = not is_quantized or merge.recipe.quantize == "fp8"
        try:
            comparison = _compare(client, merge, record.samples, "trainer")
            if comparison.is_within(noise=0) or (has_known_noise and self._is_noise(comparison, merge)):
                return []
        except OtherTokens as error:
            return [finding("server-differs", error.message, "drop vLLM's --tokenizer")]
        except (Cancelled, Unreachable):
            raise
        except MaterializeError as error:
            message = f"the server could not be checked against the trainer's record of {label}: {error.message}"
            return [finding("server-check-inconclusive", message, "run verify --url, which says more")]
        figures = describe_logits(comparison.report)
        if has_known_noise:
            return [finding("server-differs", f"the server does not compute what {label} was trained to: {figures}")]
        message = f"the quantized server differs from the trainer's record of {label}, as quantizing may: {figures}"
        hint = "the scores are those of the quantized model; if that is meant, pass --accept server-check-inconclusive"
        return [finding("server-check-inconclusive", message, hint)]

    def _is_noise(self, comparison: Comparison, merge: AdapterMerge) -> bool:
        """Return whether low precision explains the difference. Only a close call is measured a second time."""
        with self._measuring:
            if self._noise is not None:
                if comparison.is_within(self._noise):
                    return True
                if not comparison.is_within(_NOISE_SPREAD * self._noise):
                    return False
            try:
                self._noise = measure_noise(merge, comparison.samples)
            except MaterializeError as error:  # such as a model that must be held whole, and does not fit
                if isinstance(error, Cancelled) or comparison.is_within(_LARGEST_NOISE):
                    raise
                return False
            return comparison.is_within(self._noise)


def _compare(client: Client, merge: AdapterMerge, samples: list[Sample], reference: Reference) -> Comparison:
    merge.progress.on_stage("asking the server", 0)
    layout = merge.bindings[-1].layout
    vocabulary_size = layout.shapes[f"{layout.input_embedding}.weight"][0]
    return compare_server(client, samples, reference, merge.recipe.tolerance, vocabulary_size)


def _hint_for_difference(client: Client, key: str) -> str:
    with suppress(MaterializeError):  # a plain vLLM does not say what it holds
        served = client.status().served
        if served.key != key:
            return f"it holds {served.label}, under another key"
    return (
        "if it was started on this merge and verify --logits passes, vLLM loads it otherwise than transformers does, "
        "as with an untied head that it ignores"
    )
