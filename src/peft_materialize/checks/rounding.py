"""Whether the change survived rounding."""

from ..errors import CheckFailed
from ..manifest import Manifest, MergeManifest

WARN_BELOW = 0.5
_FP32_NOISE = 3e-7  # an untrained DoRA changes the weights by this much
_WAYS_OUT = "use --dtype float16 or --dtype float32, and serve in that dtype, or use --rounding stochastic"


def rounding_warnings(manifest: Manifest) -> list[str]:
    changes = [entry.relative_change for entry in manifest.tensors.values()]
    if changes and all(change is not None and change < _FP32_NOISE for change in changes):
        if isinstance(manifest, MergeManifest) and any(manifest.options["scale"]):
            return ["the adapter changes nothing, as when every lora_B is zero: the output equals the base"]
    elif (kept := manifest.delta_kept) is not None and kept < WARN_BELOW:
        return [
            f"rounding to {manifest.dtype} lost most of the change: only {kept:.1%} of it is kept (delta_kept); "
            + _WAYS_OUT
        ]
    return []


def check_delta_kept(manifest: Manifest, least: float | None) -> None:
    if least is not None and (kept := manifest.delta_kept) is not None and kept < least:
        raise CheckFailed(
            f"rounding to {manifest.dtype} keeps {kept:.3g} of the change (delta_kept), "
            f"below --min-delta-kept {least:g}",
            _WAYS_OUT,
        )
