"""Whether there was a change, and whether it survived rounding."""

import statistics
from collections.abc import Iterator

from peft_materialize.common.findings import Finding, finding
from peft_materialize.merge.compute.kernels.thresholds import FP32_NOISE, LOST_BELOW
from peft_materialize.merge.manifest import BlendManifest, Manifest, MergeManifest, TensorRecord
from peft_materialize.merge.migrations import is_older


def _is_unchanged(tensor: TensorRecord) -> bool:
    return tensor.relative_change is not None and tensor.relative_change < FP32_NOISE


def share_if_lost(manifest: Manifest) -> float | None:
    """What the whole model or its median tensor keeps, if that is too little. One large change hides no others."""
    shares = [one.delta_kept for one in manifest.tensors.values() if not _is_unchanged(one)]
    known = [share for share in shares if share is not None]
    if not known or manifest.delta_kept is None:
        return None
    least = min(manifest.delta_kept, statistics.median(known))
    return least if least < LOST_BELOW else None


def rounding_findings(manifest: Manifest, in_sweep: bool) -> Iterator[Finding]:
    if manifest.tensors and all(map(_is_unchanged, manifest.tensors.values())):
        if isinstance(manifest, MergeManifest) and any(manifest.options["scale"]):
            message = "the adapter changes nothing, as when every lora_B is zero: the output equals the base"
            yield finding("untrained" if in_sweep else "changes-nothing", message)
    elif (kept := share_if_lost(manifest)) is not None:
        whose = "of it" if kept == manifest.delta_kept else "of the median tensor's"
        message = f"rounding to {rounded_to(manifest)} lost the change: only {kept:.1%} {whose} is kept (delta_kept)"
        if _rounding_was_asked_for(manifest):
            yield finding("rounding-loss", message)
        else:
            yield finding("change-lost", message, "merge it again" if is_older(manifest) else wider_output(manifest))


def _rounding_was_asked_for(manifest: Manifest) -> bool:
    """Older manifests do not tell --rounding nearest from the default."""
    rounding = (
        manifest.rounding if isinstance(manifest, BlendManifest) else getattr(manifest, "options", {}).get("rounding")
    )
    return rounding == "stochastic" or (rounding == "nearest" and not is_older(manifest))


def _is_fp8(manifest: Manifest) -> bool:
    return bool(manifest.contents.get("options", {}).get("quantize") == "fp8")


def rounded_to(manifest: Manifest) -> str:
    return "FP8" if _is_fp8(manifest) else manifest.dtype


def wider_output(manifest: Manifest) -> str:
    """The way to lose less."""
    if _is_fp8(manifest):
        return "drop --quantize, or use --quantize keep on a quantized base"
    if manifest.dtype == "float32":
        return "no dtype is finer, so pass a checkpoint that was trained for longer"
    return "use --dtype float32, and serve in that dtype"
