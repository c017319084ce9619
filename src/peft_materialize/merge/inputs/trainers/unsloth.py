"""Unsloth. It has packed a fused expert's B as (out, experts, r), where PEFT has (out, r, experts)."""

from typing import Any

from peft_materialize.common.errors import MaterializeError

from .format import TrainerFormat

_FIELD, _DETAIL = "lora_B_layout", "unsloth_fused_expert_lora"
_GROUPED, _AS_PEFT = "grouped_by_expert", "rank_major"


def rewrite_config(config: dict[str, Any], label: str) -> dict[str, Any]:
    """Its markers become `grouped_experts`: the names of such parameters, with "*" for all, and whether each is."""
    mapping = config.get("auto_mapping")
    mapping = mapping if isinstance(mapping, dict) else {}
    layouts: dict[str, Any] = {}
    if mapping.get("unsloth_fixed") and config.get("target_parameters"):  # it wrote no marker at first
        layouts["*"] = _GROUPED
    for source in (mapping, config):
        detail = source.get(_DETAIL) or {}
        try:
            for holder in (source, detail):
                layouts |= {"*": holder[_FIELD]} if holder.get(_FIELD) else {}
            layouts |= {name: entry[_FIELD] for name, entry in detail.get("parameters", {}).items()}
            is_known = detail.get("lora_A_layout", _GROUPED) == _GROUPED and {*layouts.values()} <= {_GROUPED, _AS_PEFT}
        except (AttributeError, KeyError, TypeError):
            is_known = False
        if not is_known:
            raise MaterializeError(
                f"{label}: Unsloth's {_FIELD} is of a kind that is not known: {source.get(_FIELD) or detail!r:.200}",
                "merge it with Unsloth",
            )
    if _GROUPED not in layouts.values():
        return config
    return config | {"grouped_experts": {name: layout == _GROUPED for name, layout in layouts.items()}}


FORMAT = TrainerFormat(fields=(_FIELD, _DETAIL, "grouped_experts", "unsloth_version"), rewrite_config=rewrite_config)
