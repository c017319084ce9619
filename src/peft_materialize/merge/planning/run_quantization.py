"""Works out how the trainer quantized the base on loading it, from the flag and from the first stage's files."""

import dataclasses
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import Cancelled, MaterializeError
from peft_materialize.common.locations.locate import locate, resolve
from peft_materialize.common.options.recipe import Access
from peft_materialize.common.progress import Progress
from peft_materialize.formats.quantization.on_load import OnLoad, stated_on_load
from peft_materialize.formats.quantization.settings import find_settings
from peft_materialize.merge.inputs.adapters.methods import UNMERGED_HINT, initialisation, moves_base
from peft_materialize.merge.inputs.adapters.reading import read_config
from peft_materialize.merge.inputs.base import CONFIG, Base
from peft_materialize.merge.inputs.scan.checkpoint import Checkpoint

from .audits.quantization import has_quantized_name


def with_named_bases_quantization(first: Checkpoint, base: Base, access: Access, progress: Progress) -> Checkpoint:
    """Add the quantization of the base that the adapter names, if that is another one than ours.

    A stored 4-bit repo keeps some layers whole, and only its own config says which.
    """
    named = read_config(first.adapter).get("base_model_name_or_path")
    if not named or named == base.label or first.run.config is not None:
        return first
    config = _config_of_named_base(named, base, access, progress)
    if config is None:
        return first
    settings = find_settings(config, {})
    if not stated_on_load(settings) and not has_quantized_name(named):
        return first
    run = dataclasses.replace(first.run, quantization=settings or first.run.quantization, quantized_base=named)
    return dataclasses.replace(first, run=run)


def _config_of_named_base(named: str, base: Base, access: Access, progress: Progress) -> dict[str, Any] | None:
    """Return None if it is gone or out of reach. The Hub is asked only for a name that looks quantized."""
    try:
        is_local = not access.hub_only and isinstance(resolve(named), Path)
        if not is_local and not has_quantized_name(named):
            return None
        location = locate(named, access, progress)
        if location.label == base.label or CONFIG not in location.names():
            return None
        return location.open(CONFIG).read_object()
    except Cancelled:
        raise
    except (MaterializeError, OSError, ValueError):
        return None


def choose_on_load(base: Base, first: Checkpoint, asked: str | None) -> OnLoad | None:
    """Return how to quantize a base of floats, or None to leave it as it is. `asked` is --base-quantization."""
    stored = stated_on_load(base.quantization)
    if base.quantization and asked not in (None, "none", stored and stored.kind):
        raise MaterializeError(
            f"--base-quantization is {asked}, but {base.label} is quantized already", "drop the flag"
        )
    stated = stated_on_load(first.run.quantization) or OnLoad("none")
    kind = asked or stated.kind
    on_load = None
    if kind != "none" and not base.quantization:
        on_load = dataclasses.replace(stated, kind=kind)
    config = read_config(first.adapter)
    if moves_base(config) and (on_load or (stored and initialisation(config) == "olora")):
        raise MaterializeError(
            f"{config.label}: {initialisation(config)} on a bitsandbytes base cannot be merged exactly: "
            "the weights that it moved were quantized afterwards",
            UNMERGED_HINT,
        )
    return on_load
