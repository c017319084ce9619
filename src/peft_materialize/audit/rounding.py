"""Whether the change survived rounding."""

from ..errors import CheckFailed
from ..findings import Finding, finding
from ..manifest import Manifest, MergeManifest

MEASURED = ("untrained", "changes-nothing", "rounding-loss")  # worked out from the manifest again on every hit
WARN_BELOW = 0.5
_FP32_NOISE = 3e-7  # an untrained DoRA changes the weights by this much
_WAYS_OUT = "use --dtype float16 or --dtype float32, and serve in that dtype, or use --rounding stochastic"


def rounding_findings(manifest: Manifest, in_sweep: bool) -> list[Finding]:
    changes = [entry.relative_change for entry in manifest.tensors.values()]
    if changes and all(change is not None and change < _FP32_NOISE for change in changes):
        if isinstance(manifest, MergeManifest) and any(manifest.options["scale"]):
            message = "the adapter changes nothing, as when every lora_B is zero: the output equals the base"
            return [finding("untrained" if in_sweep else "changes-nothing", message)]
    elif (kept := manifest.delta_kept) is not None and kept < WARN_BELOW:
        dtype, ways_out = _rounded_to(manifest)
        message = f"rounding to {dtype} lost most of the change: only {kept:.1%} of it is kept (delta_kept)"
        return [finding("rounding-loss", message, ways_out)]
    return []


def check_delta_kept(manifest: Manifest, least: float | None) -> None:
    if least is not None and (kept := manifest.delta_kept) is not None and kept < least:
        dtype, ways_out = _rounded_to(manifest)
        raise CheckFailed(
            f"rounding to {dtype} keeps {kept:.3g} of the change (delta_kept), below --min-delta-kept {least:g}",
            ways_out,
        )


def _rounded_to(manifest: Manifest) -> tuple[str, str]:
    """The type, and the ways to lose less."""
    if manifest.contents.get("options", {}).get("quantize") == "fp8":
        return "FP8", "use --rounding stochastic, or --quantize keep on a quantized base, or drop --quantize"
    return manifest.dtype, _WAYS_OUT
