"""Whether an evaluation that is stored still stands."""

from pathlib import Path
from typing import Any

from msgspec import UNSET

from peft_materialize.common.files.digests import digest_of
from peft_materialize.common.findings import Policy
from peft_materialize.common.findings.catalogue.scores import KINDS
from peft_materialize.evaluate.results.memory import changed_inputs
from peft_materialize.evaluate.results.outcome import BASE, Outcome
from peft_materialize.evaluate.results.store import scores_of, with_scores
from peft_materialize.evaluate.runs.contents import base_identity, origin_of, setup_of
from peft_materialize.merge.compute.kernels.thresholds import FP32_NOISE
from peft_materialize.merge.identity import why_outdated
from peft_materialize.merge.manifest import Manifest, MergeManifest, read_manifest
from peft_materialize.merge.pipeline import Merge

from .evaluators.evaluation import Evaluation
from .job import Job


def identify(job: Job, merge: Merge) -> dict[str, Any]:
    """The fields of an outcome that say which model it is of."""
    merge.hash_inputs()
    model = base_identity(merge) if job.name == BASE else merge.key
    options = setup_of(merge, ignoring_scale=job.scale is not None)
    if job.vllm_args:
        model, options = (digest_of([part, job.vllm_args]) for part in (model, options))
    return dict(key=merge.key, model_id=model, options_id=options, base_id=origin_of(merge, job.vllm_args) or UNSET)


def weights_id(manifest: Manifest) -> str:
    """The key also differs for the same weights, as for step 0 and the base. What each tensor has kept does not."""
    if isinstance(manifest, MergeManifest) and manifest.model and not manifest.tensors:
        shards = sorted(file.sha256 for name, file in manifest.files.items() if name.endswith(".safetensors"))
        return digest_of(shards or manifest.key)
    changed = {
        name: [tensor.relative_change, tensor.delta_kept]
        for name, tensor in manifest.tensors.items()
        if (tensor.relative_change or 0) > FP32_NOISE and (tensor.delta_kept or 0) > 0.01
    }
    return digest_of(changed)


def refreshed(outcome: Outcome, folder: Path) -> Outcome:
    """With the score files that have appeared or changed since."""
    if not (outcome.is_evaluated or outcome.parts):
        return outcome
    scores = scores_of(folder, outcome)
    return with_scores(outcome, scores).with_findings((), ("no-score", "nothing-scored") if scores.metrics else ())


def what_changed(stored: Outcome, folder: Path, wanted: Outcome, evaluation: Evaluation, merge: Merge) -> str | None:
    manifest = read_manifest(folder)
    is_older_key = manifest and not manifest.spec_version and not why_outdated(manifest, merge, stored.name == BASE)
    if stored.model_id != wanted.model_id and not is_older_key:
        return "its checkpoint, base or merge options have changed"
    if stored.command != wanted.command:
        return "the command has changed"
    if changed := changed_inputs(stored, evaluation.inputs, evaluation.written):
        return f"{', '.join(changed[:3])} has changed"
    if (manifest := read_manifest(folder)) and manifest.key == merge.key and why_outdated(manifest, merge):
        return "an older release merged it wrongly"
    return None


def what_is_wrong(stored: Outcome, folder: Path, policy: Policy, least_kept: float | None) -> str | None:
    """What a new attempt may mend. A finding about the merge is not among that, since the merge would be the same."""
    if least_kept is not None and stored.delta_kept is not None and stored.delta_kept < least_kept:
        return "it is below --min-delta-kept"
    manifest = read_manifest(folder)
    of_merge = {one.code for one in manifest.findings} if manifest else set()
    is_mendable = (
        one for one in stored.findings if one.code in KINDS or (one.code not in of_merge and not stored.some_inputs)
    )
    return next((one.message for one in is_mendable if Policy(accept=policy.accept).refuses(one)), None)


def why_due(stored: Outcome | None, folder: Path, wanted: Outcome, evaluation: Evaluation, merge: Merge) -> str | None:
    """None if it is done."""
    if stored is None:
        return "it has not been evaluated"
    if evaluation.redo:
        return "--redo was given"
    if cause := what_changed(stored, folder, wanted, evaluation, merge):
        return cause
    if not stored.is_evaluated:
        return f"its status is {stored.status}"
    return what_is_wrong(refreshed(stored, folder), folder, merge.recipe.policy, merge.recipe.min_delta_kept)
