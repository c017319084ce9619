"""axolotl. The config.json that it saves in the run's folder is read by `live_config`."""

import json
import re
from contextlib import suppress

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.findings import finding
from peft_materialize.common.locations.location import Subfolder
from peft_materialize.common.locations.side_files import CARD, holds_weights
from peft_materialize.formats.tensors.sources import Tensors
from peft_materialize.merge.inputs.roles import Role

from .trainer import Config, Dialect, ImageLimits, RunFacts, Trainer, holds, image_limits, mapping, parse_yaml, text_in

_LOG = "debug.log"
_START_OF_LOG = 1 << 17  # bytes, within which it logs the recipe
_THROUGH_QUANTIZER = "nvfp4_merge_aware"


def detect(folder: Subfolder) -> bool:
    if holds(folder, r"tokens_state\.json|relora/") or "axolotl version:" in text_in(folder, CARD):
        return True
    return "[axolotl." in text_in(folder, _LOG, _START_OF_LOG)


def read(folder: Subfolder) -> RunFacts:
    recipe = _recipe_in_card(folder) or _recipe_in_log(folder)
    findings = []
    policy = recipe.get("nonexpert_quantization")
    if policy not in (None, "none", "bf16"):
        message = f"the recipe in {folder.label} has nonexpert_quantization: {policy}, which cannot be repeated"
        findings.append(finding("quantization-differs", message, "merge it with axolotl merge-lora"))
    return RunFacts(
        moved_base=_base_of_relora(folder),
        quantized_experts=_kind_of_experts(recipe),
        template_defaults=mapping(recipe.get("chat_template_kwargs")),
        image_limits=_image_size(recipe.get("image_size")),
        findings=tuple(findings),
    )


def _recipe_in_card(folder: Subfolder) -> Config:
    """It quotes the recipe in the run's card when training ends."""
    quoted = re.search(r"axolotl version:.*?```yaml\s(.*?)^```", text_in(folder, CARD), re.DOTALL | re.MULTILINE)
    return (parse_yaml(quoted[1]) or {}) if quoted else {}


def _recipe_in_log(folder: Subfolder) -> Config:
    """It logs the recipe when a command starts. `merge-lora` logs one that has the quantization turned off."""
    logged = re.search(r"config:\s*^(\{.*?^\})", text_in(folder, _LOG, _START_OF_LOG), re.DOTALL | re.MULTILINE)
    with suppress(ValueError):
        recipe = mapping(json.loads(logged[1])) if logged else {}
        if not recipe.get("merge_lora"):
            return recipe
    return {}


def _base_of_relora(folder: Subfolder) -> Subfolder | None:
    """ReLoRA merges the adapter into the base at each restart, and saves that base beside the next adapter."""
    relora = folder / "relora"
    return relora if "relora" in folder.folders and any(map(holds_weights, relora.files)) else None


def _kind_of_experts(recipe: Config) -> str | None:
    """Return the value of --base-quantization that says how the fused experts were quantized, if they were."""
    if not recipe.get("quantize_moe_experts"):
        return None
    if recipe.get("load_in_8bit"):
        return "int8"
    kind = "fp4" if recipe.get("bnb_4bit_quant_type") == "fp4" else "nf4"
    is_double = mapping(recipe.get("bnb_config_kwargs")).get("bnb_4bit_use_double_quant", True)
    return f"{kind}-double" if is_double else kind


def _image_size(size: object) -> ImageLimits | None:
    """It brings each image to one size, which is a side's length or a pair of them."""
    match size:
        case int(side):
            return image_limits(side * side, side * side)
        case [int(width), int(height)]:
            return image_limits(width * height, width * height)
    return None


def _was_trained_through_quantizer(config: Config, tensors: Tensors) -> bool:
    return bool(config.get(_THROUGH_QUANTIZER))


def _refuse(config: Config, label: str) -> Config:
    raise MaterializeError(
        f"{label} has {_THROUGH_QUANTIZER}: the trainer rounded the merged weights to NVFP4 in each step, "
        "so a merge as floats is a model that was never trained",
        "merge it with axolotl merge-lora",
    )


TRAINER = Trainer(
    "axolotl",
    detect,
    read,
    files={
        r"tokens_state\.json": Role.TRAINING_STATE,
        r"debug\.log": Role.RUN_SETTINGS,
        "merged/": Role.COPY,
        "relora/": Role.BASE_WEIGHTS,
    },
    dialect=Dialect(_was_trained_through_quantizer, _refuse),
)
