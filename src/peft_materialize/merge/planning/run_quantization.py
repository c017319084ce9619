"""How the trainer quantized the base on loading it, from the flag and from each stage's files."""

from pathlib import Path

from peft_materialize.common.errors import Cancelled, MaterializeError
from peft_materialize.common.locations.locate import locate, resolve
from peft_materialize.common.options.recipe import Access
from peft_materialize.common.progress import Progress
from peft_materialize.formats.quantization.on_load import OnLoad, stated_on_load
from peft_materialize.formats.quantization.settings import find_settings
from peft_materialize.merge.inputs.adapters.config import AdapterConfig
from peft_materialize.merge.inputs.adapters.files import AdapterFiles
from peft_materialize.merge.inputs.adapters.methods import initialisation, moves_base
from peft_materialize.merge.inputs.base import CONFIG, Base

from .audits.quantization import has_quantized_name


def follow_named_base(
    base: Base, first: AdapterFiles, config: AdapterConfig, access: Access, progress: Progress
) -> None:
    """A stored 4-bit repo keeps some layers whole, and only its own config says which. Notes that in `first.run`.

    The Hub is asked only for a name that looks quantized.
    """
    named, run = config.get("base_model_name_or_path"), first.run
    if not named or named == base.label or run.config is not None:
        return
    try:
        if not has_quantized_name(named) and (access.hub_only or not isinstance(resolve(named), Path)):
            return
        location = locate(named, access, progress)
        file = location.open(CONFIG) if location.label != base.label and CONFIG in location.names() else None
        settings = find_settings(file.read_object(), {}) if file else None
    except Cancelled:
        raise
    except (MaterializeError, OSError, ValueError):  # it is gone or out of reach, which the audit then says
        return
    if file and (stated_on_load(settings) or has_quantized_name(named)):
        run.quantization, run.quantized_base = settings or run.quantization, named


def choose_on_load(base: Base, first: AdapterFiles, config: AdapterConfig, asked: str | None) -> OnLoad | None:
    """`asked` is --base-quantization."""
    own = stated_on_load(base.quantization)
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
