"""Unsloth. It has packed a fused expert's B as (out, experts, r), where PEFT has (out, r, experts)."""

from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.formats.tensors.sources import Tensors

from .trainer import Config, Dialect, Trainer

_LAYOUT = "lora_B_layout"
_DETAIL = "unsloth_fused_expert_lora"
_GROUPED = "grouped_by_expert"
_AS_PEFT = "rank_major"


def _auto_mapping(config: Config) -> Config:
    mapping = config.get("auto_mapping")
    return mapping if isinstance(mapping, dict) else {}


def _is_its_adapter(config: Config, tensors: Tensors) -> bool:
    return any(name in config or name in _auto_mapping(config) for name in (_LAYOUT, _DETAIL, "unsloth_fixed"))


def _translate_config(config: Config, label: str) -> Config:
    """Turn its markers into `grouped_experts`, which says for each parameter, or "*" for all, whether B is packed."""
    mapping = _auto_mapping(config)
    layouts: dict[str, Any] = {}
    if mapping.get("unsloth_fixed") and config.get("target_parameters"):  # its first releases wrote no marker
        layouts["*"] = _GROUPED
    for section in (mapping, config):
        stated = _layouts_in(section)
        if stated is None:
            shown = section.get(_LAYOUT) or section.get(_DETAIL)
            raise MaterializeError(
                f"{label}: Unsloth's {_LAYOUT} is of a kind that is not known: {shown!r:.200}", "merge it with Unsloth"
            )
        layouts |= stated
    if _GROUPED not in layouts.values():
        return config
    return config | {"grouped_experts": {name: layout == _GROUPED for name, layout in layouts.items()}}


def _layouts_in(section: Config) -> dict[str, str] | None:
    """Return the layouts of B that one section of the config states, or None if we do not know one of them."""
    detail = section.get(_DETAIL) or {}
    try:
        for_all = detail.get(_LAYOUT) or section.get(_LAYOUT)
        layouts = {"*": for_all} if for_all else {}
        layouts |= {name: entry[_LAYOUT] for name, entry in detail.get("parameters", {}).items()}
        is_known = detail.get("lora_A_layout", _GROUPED) == _GROUPED and {*layouts.values()} <= {_GROUPED, _AS_PEFT}
    except (AttributeError, KeyError, TypeError):
        return None
    return layouts if is_known else None


TRAINER = Trainer(
    "Unsloth",
    dialect=Dialect(_is_its_adapter, _translate_config),
    config_fields=(_LAYOUT, _DETAIL, "grouped_experts", "unsloth_version"),
)
