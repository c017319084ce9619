"""How the trainer quantized the base on loading it, from the flag and from each stage's files."""

import re
from collections.abc import Iterator, Sequence

from ..adapters.config import AdapterConfig
from ..adapters.files import AdapterFiles
from ..adapters.methods import initialisation, moves_base
from ..checkpoints.base import Base
from ..errors import MaterializeError
from ..options.recipe import Recipe
from ..quantization.on_load import OnLoad, stated_on_load
from .lineage import merge_trained_on

_QUANTIZED_NAME = re.compile(r"(?i)(?<![a-z0-9])(bnb|[48]bit|nf4|int[48]|gptq|awq)(?![a-z0-9])")


def choose_on_load(base: Base, first: AdapterFiles, config: AdapterConfig, recipe: Recipe) -> OnLoad | None:
    asked, own = recipe.base_quantization, stated_on_load(base.quantization)
    if base.quantization and asked not in (None, "none", own and own.kind):
        raise MaterializeError(
            f"--base-quantization is {asked}, but {base.label} is quantized already", "drop the flag"
        )
    stated = stated_on_load(first.run.quantization)
    kind = asked or (stated.kind if stated else "none")
    on_load = None if base.quantization or kind == "none" else OnLoad(kind, stated.skipped if stated else None)
    if moves_base(config) and (on_load or (own and initialisation(config) == "olora")):
        raise MaterializeError(
            f"{config.label}: {initialisation(config)} on a bitsandbytes base cannot be merged exactly: "
            "the weights that it moved were quantized afterwards",
            "evaluate it unmerged, with PeftModel.from_pretrained",
        )
    return on_load


def _trained_on(files: AdapterFiles) -> str | None:
    """The kind or the method of quantization that the run's files state."""
    stated = files.run.quantization
    if on_load := stated_on_load(stated):
        return on_load.kind
    method = stated.get("quant_method") if isinstance(stated, dict) else stated
    return str(method) if method else None


def quantization_warnings(
    base: Base,
    adapters: Sequence[AdapterFiles],
    configs: Sequence[AdapterConfig],
    on_load: OnLoad | None,
    recipe: Recipe,
) -> Iterator[str]:
    kind = on_load.kind if on_load else "none"
    on_the_base = adapters if recipe.combine else adapters[:1]
    a_later_one_had_floats = False
    for files, config in list(zip(adapters, configs, strict=True))[len(on_the_base) :]:
        if trained_on := _trained_on(files):
            yield (
                f"{files.label} was trained on a base quantized with {trained_on}, but nothing is quantized between "
                "stages. If the earlier ones were merged for that run, pass their merge as --base"
            )
        elif files.run.config:
            a_later_one_had_floats = True
            merge = merge_trained_on(files, config, recipe)
            is_settled = recipe.base_quantization or (merge and merge.options.get("base_quantization") == kind)
            if on_load and not is_settled:
                yield (
                    f"{files.label} was trained on floats, and {adapters[0].label} on {kind}. If that stage was merged "
                    f"into the original weights for it, pass --base-quantization none; if not, pass {kind}"
                )
    if base.quantization or (a_later_one_had_floats and recipe.base_quantization == "none"):
        return
    for files in on_the_base:
        if (trained_on := _trained_on(files)) and trained_on != kind:
            yield (
                f"{files.label} was trained on a base quantized with {trained_on}, and is merged into "
                + ("the unquantized weights" if kind == "none" else f"{kind} ones")
                + ". Pass the base as the trainer saw it"
            )
    if not recipe.base_quantization:
        yield from _hints(base, adapters[0], configs[0])


def _hints(base: Base, first: AdapterFiles, config: AdapterConfig) -> Iterator[str]:
    hints = list(first.run.quantization_hints)
    named = str(config.get("base_model_name_or_path", "")).rstrip("/").rpartition("/")[2]
    if _QUANTIZED_NAME.search(named) and named != base.label.rpartition("/")[2]:
        hints.append(f"it names {named} as its base")
    if hints and not (first.run.quantization or first.run.config):
        yield (
            f"{first.label} may have been trained on a quantized base, as in QLoRA: {hints[0]}. If so, pass "
            "--base-quantization with the run's kind, such as nf4; if not, pass --base-quantization none"
        )
