"""Judges from a manifest whether the merge changed anything, and whether that change survived rounding."""

import math
import statistics
from collections.abc import Iterator

from msgspec import UNSET

from peft_materialize.common.findings import Finding, finding
from peft_materialize.merge.compute.kernels.thresholds import (
    FP32_NOISE,
    LOST_BELOW,
    NEGLIGIBLE_CHANGE,
    OVERSHOT_ABOVE,
    SWAMPED_FROM,
)
from peft_materialize.merge.manifest import BlendManifest, Manifest, MergeManifest, TensorRecord
from peft_materialize.merge.migrations import is_older

# The root mean square of the error of rounding to E4M3, relative to the weights.
_FP8_ERROR = 0.026


def rounding_findings(manifest: Manifest, in_sweep: bool) -> Iterator[Finding]:
    """Yield at most one finding: that nothing changed, that rounding lost the change, or that its noise swamps it."""
    if manifest.tensors and all(map(_is_unchanged, manifest.tensors.values())):
        if isinstance(manifest, MergeManifest) and any(manifest.options["scale"]):
            yield finding("untrained" if in_sweep else "changes-nothing", _describe_no_change(manifest))
        return
    kept = share_if_lost(manifest)
    if kept is not None:
        whose = "of it" if kept == manifest.delta_kept else "of the median tensor's"
        message = f"rounding to {rounded_to(manifest)} lost the change: only {kept:.1%} {whose} is kept (delta_kept)"
        if _rounding_was_asked_for(manifest):
            yield finding("rounding-loss", message)
        else:
            yield finding("change-lost", message, "merge it again" if is_older(manifest) else wider_output(manifest))
        return
    swamped = why_swamped(manifest)
    if swamped:
        yield finding("rounding-noise", swamped)


def _is_unchanged(tensor: TensorRecord) -> bool:
    return tensor.relative_change is not None and tensor.relative_change < FP32_NOISE


def _describe_no_change(manifest: Manifest) -> str:
    if any(tensor.relative_change for tensor in manifest.tensors.values()):
        return f"the adapter changes nothing beyond fp32's own error: no tensor moves by {FP32_NOISE:g} of its norm"
    return "the adapter changes nothing, as when every lora_B is zero: the output equals the base"


def share_if_lost(manifest: Manifest) -> float | None:
    """Return the share of the change that was kept, if that is too little, and otherwise None.

    Both the whole model and its median tensor count, so that one large change cannot hide the loss of the others.
    """
    changed = [tensor for tensor in manifest.tensors.values() if not _is_unchanged(tensor)]
    shares = [tensor.delta_kept for tensor in changed if tensor.delta_kept is not None]
    if not shares:
        return None
    least = statistics.median(shares)
    if manifest.delta_kept is not None:
        least = min(least, manifest.delta_kept)
    return least if least < LOST_BELOW else None


def lost_what_auto_now_keeps(manifest: Manifest) -> bool:
    """Return whether an earlier release's `--rounding auto` lost this change by giving up on its faintest tensors."""
    if _is_fp8(manifest) or share_if_lost(manifest) is None:
        return False
    return any(
        NEGLIGIBLE_CHANGE < (tensor.relative_change or 0) < FP32_NOISE and not tensor.rounding
        for tensor in manifest.tensors.values()
    )


def why_swamped(manifest: Manifest) -> str | None:
    """Return a message if FP8's rounding noise swamps the change, and otherwise None."""
    noise = _fp8_noise(manifest)
    if noise is None:
        return None
    # With a measured noise, the share is withheld exactly where it means nothing.
    is_meaningless = manifest.delta_kept is None or manifest.delta_kept > OVERSHOT_ABOVE
    if noise < SWAMPED_FROM and not is_meaningless:
        return None
    return f"rounding to FP8 swamps the change: its noise is about {noise:,.0f} times as large as the change itself"


def _fp8_noise(manifest: Manifest) -> float | None:
    """Return the size of FP8's rounding error as a multiple of the change, or None if there is no such figure."""
    if not _is_fp8(manifest):
        return None
    if manifest.rounding_noise is not UNSET:
        return manifest.rounding_noise
    # Earlier releases did not measure it, so it is estimated from the size of the change.
    sizes = [tensor.relative_change for tensor in manifest.tensors.values() if tensor.relative_change]
    if not sizes:
        return None
    noise = _FP8_ERROR / math.sqrt(statistics.fmean(size**2 for size in sizes))
    if _rounding_of(manifest) == "stochastic" or getattr(manifest, "dequantized", False):
        # A quantized base may lie on FP8's values already. Then only a few weights move, each by a whole step.
        return math.sqrt(noise)
    return noise


def _rounding_of(manifest: Manifest) -> object:
    if isinstance(manifest, BlendManifest):
        return manifest.rounding
    return getattr(manifest, "options", {}).get("rounding")


def _rounding_was_asked_for(manifest: Manifest) -> bool:
    rounding = _rounding_of(manifest)
    # Older manifests do not tell --rounding nearest from the default.
    return rounding == "stochastic" or (rounding == "nearest" and not is_older(manifest))


def _is_fp8(manifest: Manifest) -> bool:
    return bool(manifest.contents.get("options", {}).get("quantize") == "fp8")


def rounded_to(manifest: Manifest) -> str:
    """Return the name of the type that the changed weights were rounded to, such as "bfloat16" or "FP8"."""
    return "FP8" if _is_fp8(manifest) else manifest.dtype


def wider_output(manifest: Manifest) -> str:
    """Return the hint on how to lose less of the change."""
    if _is_fp8(manifest):
        return "drop --quantize, or use --quantize keep on a quantized base"
    if manifest.dtype == "float32":
        return "no dtype is finer, so pass a checkpoint that was trained for longer"
    return "use --dtype float32, and serve in that dtype"
