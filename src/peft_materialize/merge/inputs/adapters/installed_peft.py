"""What the installed PEFT can do with an adapter that another release saved.

A plain LoRA is merged by our own code, whatever the release. PEFT runs the other methods, the transformers engine
and the logit check.
"""

import importlib.metadata
import inspect
import re
from collections.abc import Collection
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.formats.architecture.quiet import using_peft

from .config import AdapterConfig
from .methods import CHECKED_PEFT, VARIANT_FIELDS, is_plain_lora


def installed_version() -> tuple[int, ...]:
    """Return the installed release, such as (0, 18, 1)."""
    numbers = re.findall(r"\d+", importlib.metadata.version("peft"))
    return tuple(map(int, numbers[:3]))


def is_from_newer_peft(config: AdapterConfig) -> bool:
    """Return whether the adapter was saved by a later minor release than the installed one."""
    return config.peft_version is not None and config.peft_version[:2] > installed_version()[:2]


def transposes_experts(is_stored_transposed: bool) -> bool:
    """Return whether the installed PEFT adds (B·A)ᵀ to each fused expert, and not B·A.

    From 0.19.1 on, it does so for experts that are stored as (in, out). Up to 0.18 it always did, and 0.19.0 had the
    rule backwards.
    """
    version = installed_version()
    if version < (0, 19, 0):
        return True
    if version == (0, 19, 0):
        return not is_stored_transposed
    return is_stored_transposed


def peft_fields(method: str) -> Collection[str]:
    """Return the fields of the method's config that the installed PEFT knows."""
    return inspect.signature(_config_class(method)).parameters


def peft_defaults(method: str) -> dict[str, Any]:
    """Return the fields of the method's config as the installed PEFT saves them when nothing is set."""
    return dict(_config_class(method)().to_dict())


def peft_config(values: dict[str, Any]) -> Any:
    """Return PEFT's config object for these values, without the fields that it does not know."""
    method = str(values.get("peft_type", "LORA")).upper()
    fields = peft_fields(method)
    known = {name: value for name, value in values.items() if name in fields}
    return _config_class(method)(**known | {"inference_mode": True})


def check_peft_can_merge(config: AdapterConfig) -> None:
    """Raise if the installed PEFT would leave out a part of the adapter's method, since it predates that part."""
    if is_plain_lora(config):
        return
    fields = peft_fields(config.method)
    for name, value in config.values.items():
        is_pefts_own = name in VARIANT_FIELDS or is_from_newer_peft(config)
        if value and name not in fields and is_pefts_own:
            raise _needs_newer_peft(f"{config.label} sets {name}", config.peft_version)


def upgrade_hint(saved_by: tuple[int, ...] | None) -> str:
    """Name the release to install: the one that saved the adapter, or else the newest that we have checked."""
    needed = saved_by if saved_by and saved_by[:2] > installed_version()[:2] else CHECKED_PEFT
    return f'run pip install "peft>={needed[0]}.{needed[1]}", or merge in the environment of the trainer'


def _config_class(method: str) -> Any:
    with using_peft():
        import peft

    if method not in peft.PeftType.__members__:
        raise _needs_newer_peft(f"the adapter's method is {method}", None)
    return peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(method)]


def _needs_newer_peft(cause: str, saved_by: tuple[int, ...] | None) -> MaterializeError:
    installed = ".".join(map(str, installed_version()))
    return MaterializeError(f"{cause}, which the installed PEFT {installed} does not have", upgrade_hint(saved_by))
