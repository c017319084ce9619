"""Puts a run's limits on the size of an image into the processor's settings."""

from peft_materialize.common.files.text import json_bytes
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.side_files import side_object
from peft_materialize.formats.architecture.configs import Config
from peft_materialize.merge.inputs.overlay import Files
from peft_materialize.merge.inputs.trainers.trainer import ImageLimits

_ALONE = "preprocessor_config.json"
_NESTED = "processor_config.json"  # holds the same settings under "image_processor"
# A processor with one of these cuts a large image into more tiles than a small one.
_TILING = (
    "image_grid_pinpoints", "max_patches", "max_image_tiles", "max_slice_nums", "do_image_splitting", "crop_to_patches",
    "do_pan_and_scan", "dynamic_hd", "num_crops",
)  # fmt: skip


def with_image_limits(files: Files, limits: ImageLimits | None) -> tuple[Files, list[Finding]]:
    """Return side files whose processor resizes images as the run did, or else the same files and a finding."""
    if limits is None:
        return files, []
    nested = side_object(files, _NESTED)
    stated = {_ALONE: side_object(files, _ALONE), _NESTED: nested.get("image_processor")}
    result = dict(files)
    for name, settings in stated.items():
        if not isinstance(settings, dict) or "image_processor_type" not in settings or _has_fixed_size(settings):
            continue
        kind = str(settings["image_processor_type"])
        if not kind.startswith(("Qwen2VL", "Qwen2_5_VL")):  # all of Qwen's models use these
            message = f"the run limited the size of images ({limits}), and {kind} has no such setting"
            return files, [
                finding("arguments-lost", message, "pass --tokenizer with the processor that is to be served")
            ]
        limited = _limited(settings, limits)
        if limited != settings:
            result[name] = json_bytes(nested | {"image_processor": limited} if name == _NESTED else limited)
    return result, []


def _has_fixed_size(settings: Config) -> bool:
    """Return whether every image becomes the same number of tokens, whatever its size."""
    size = settings.get("crop_size") if settings.get("do_center_crop") else settings.get("size")
    is_fixed = isinstance(size, int) or (isinstance(size, dict) and bool(size.get("height")))
    return is_fixed and not any(settings.get(name) for name in _TILING)


def _limited(settings: Config, limits: ImageLimits) -> Config:
    """Return the settings with the run's pixel limits, where those are narrower. A trainer resizes images first."""
    pixels_of_token = (settings.get("patch_size", 14) * settings.get("merge_size", 2)) ** 2
    size = settings.get("size") or {}
    own_most = settings.get("max_pixels") or size.get("longest_edge") or 1280 * pixels_of_token
    own_least = settings.get("min_pixels") or size.get("shortest_edge") or 4 * pixels_of_token
    most = min(filter(None, (own_most, limits.max_pixels, (limits.max_tokens or 0) * pixels_of_token)))
    least = min(most, max(own_least, limits.min_pixels or 0, (limits.min_tokens or 0) * pixels_of_token))
    if (least, most) == (own_least, own_most):
        return settings
    # Releases of transformers and vLLM differ in which spelling they read.
    return settings | {"min_pixels": least, "max_pixels": most, "size": {"shortest_edge": least, "longest_edge": most}}
