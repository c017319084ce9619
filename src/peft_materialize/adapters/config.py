"""adapter_config.json, read without importing PEFT."""

import functools
import math
import re
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import MaterializeError


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _is_list(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)


def _is_regex(value: Any) -> bool:
    try:
        return isinstance(value, str) and bool(re.compile(f"({value})") and re.compile(value.lstrip()))
    except (re.error, RecursionError, OverflowError):
        return isinstance(value, str) and value.startswith("(?") and _is_regex(value.partition(")")[2])  # leading flags


def _is_table(value: Any, valid: Callable[[Any], bool]) -> bool:
    return isinstance(value, dict) and all(_is_regex(key) and valid(item) for key, item in value.items())


def _is_indices(value: Any) -> bool:
    return _is_list(value, int) and all(0 <= index < 1 << 31 for index in value)


_EMBEDDING_NAMES = ("embed_tokens", "lm_head")
_NAMES = (lambda value: _is_list(value, str) or _is_regex(value), "a list of names, or a regular expression")
_SWITCH = (lambda value: isinstance(value, bool), "true or false")
_TEXT = (lambda value: isinstance(value, str), "a text")
_FIELDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "peft_type": _TEXT,
    "task_type": _TEXT,
    "peft_version": _TEXT,
    "base_model_name_or_path": _TEXT,
    "target_modules": _NAMES,
    "exclude_modules": _NAMES,
    "layers_pattern": (lambda v: _is_regex(v) or (_is_list(v, str) and all(map(_is_regex, v))), "a name, or a list"),
    "layers_to_transform": (lambda value: type(value) is int or _is_list(value, int), "a number, or a list of them"),
    "modules_to_save": (lambda value: _is_list(value, str), "a list of names"),
    "target_parameters": (lambda value: _is_list(value, str), "a list of names"),
    "token_indices": (_is_indices, "a list of token ids"),
    "trainable_token_indices": (lambda v: _is_indices(v) or _is_table(v, _is_indices), "a list of token ids"),
    "auto_mapping": (lambda value: isinstance(value, dict), "an object"),
}
_LORA_FIELDS = dict.fromkeys(
    ("use_rslora", "use_dora", "lora_bias", "fan_in_fan_out", "ensure_weight_tying"), _SWITCH
) | {
    "r": (lambda value: _is_number(value) and value >= 1 and value == int(value), "a whole number above zero"),
    "lora_alpha": (_is_number, "a number"),
    "rank_pattern": (lambda value: _is_table(value, _is_number), "a table of regular expressions and numbers"),
    "alpha_pattern": (lambda value: _is_table(value, _is_number), "a table of regular expressions and numbers"),
    "init_lora_weights": (lambda value: isinstance(value, bool | str), "true, false or a name"),
}


def ends_with(name: str, suffixes: Iterable[str]) -> bool:
    return any(name == suffix or name.endswith(f".{suffix}") for suffix in suffixes)


@functools.cache  # EVA writes a key for each module, which is more than re remembers
def _pattern(key: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({key})$")


def pattern_value(patterns: Mapping[str, Any], names: list[str], default: Any, literal: Container[str] = ()) -> Any:
    """PEFT's rule: the first key that matches the end of a module's name.

    `names` are its possible spellings. The `literal` keys are tried on the first alone.
    """
    for key, value in patterns.items():
        if any(map(_pattern(key).match, names[:1] if key in literal else names)):
            return value
    return default


@dataclass(frozen=True)
class AdapterConfig:
    values: dict[str, Any]
    label: str

    def __post_init__(self) -> None:
        for name, (valid, expected) in (_FIELDS | (_LORA_FIELDS if self.method == "LORA" else {})).items():
            if (value := self.values.get(name)) is not None and not valid(value):
                raise MaterializeError(f"{self.label}: {name} is {value!r:.80}", f"set it to {expected}")

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name)
        return default if value is None else value

    @property
    def method(self) -> str:
        return str(self.get("peft_type", "LORA")).upper()

    @property
    def peft_version(self) -> tuple[int, ...] | None:
        match = re.match(r"([0-9]{1,4})\.([0-9]{1,4})\.([0-9]{1,4})", self.get("peft_version", ""))
        return tuple(map(int, match.groups())) if match else None

    @property
    def task(self) -> str | None:
        """The task type, or else the class that the adapter was trained on."""
        return self.get("task_type") or str(self.get("auto_mapping", {}).get("base_model_class") or "") or None

    @property
    def base_note(self) -> str:
        named = self.get("base_model_name_or_path")
        return f"the adapter names {named} as its base" if named else "the adapter does not name its base"

    def patterns_matching(self, names: Collection[str]) -> set[str]:
        keys = {*self.get("rank_pattern", {}), *self.get("alpha_pattern", {})}
        return {key for key in keys if any(map(_pattern(key).match, names))}

    def rank(self, names: list[str], literal: Container[str]) -> int | None:
        rank = pattern_value(self.get("rank_pattern", {}), names, self.get("r"), literal)
        return None if rank is None else int(rank)

    def scale(self, names: list[str], literal: Container[str], rank: int) -> float:
        alpha = pattern_value(self.get("alpha_pattern", {}), names, self.get("lora_alpha"), literal)
        if not alpha:
            raise MaterializeError(
                f"{self.label}: alpha is 0 for {names[0]}, so nothing would be merged", "set the alpha used in training"
            )
        return float(alpha / (math.sqrt(rank) if self.get("use_rslora") else rank))

    def ensures_tying_of(self) -> str | None:
        """The field whose embedding `ensure_weight_tying` shares with the head: PEFT knows one by two names alone.

        PEFT saves both ends of what it tied, so this only decides for a file that holds one. Releases before 0.19
        tied less than this rule says, and their files speak for themselves.
        """
        if not self.get("ensure_weight_tying") or (self.peft_version or (0, 19)) < (0, 19):
            return None
        for field in ("modules_to_save", "target_modules"):
            names = self.get(field, [])
            if isinstance(names, str):
                if any(re.fullmatch(names, usual) for usual in _EMBEDDING_NAMES):
                    return field
            elif any(ends_with(name, _EMBEDDING_NAMES) for name in names):
                return field
        return None

    def saves_whole(self, name: str) -> bool:
        """Whether a module or parameter lies in one of `modules_to_save`."""
        return any(f".{saved}." in f".{name}." for saved in self.get("modules_to_save", []))

    def targets_parameter(self, name: str) -> bool:
        return ends_with(name, self.get("target_parameters", [])) and not self.saves_whole(name)

    def targets_module(self, name: str) -> bool:
        """PEFT's rule for `target_modules` and the fields that narrow it."""
        targets, excluded = self.get("target_modules", []), self.get("exclude_modules", [])
        if self.saves_whole(name) or (
            re.fullmatch(excluded, name) if isinstance(excluded, str) else ends_with(name, excluded)
        ):
            return False
        if isinstance(targets, str):
            return bool(re.fullmatch(targets, name))
        return name in targets or (ends_with(name, targets) and self._in_chosen_layer(name))

    def _in_chosen_layer(self, name: str) -> bool:
        if (layers := self.get("layers_to_transform", [])) == []:
            return True
        holders = self.get("layers_pattern") or [r"(?<=\.)[^.]*"]
        for holder in [holders] if isinstance(holders, str) else holders:
            if match := re.match(rf"(?:.*?\.)??(?:{holder})\.(?P<layer>[0-9]+)\.", name):
                return int(match["layer"]) in (layers if isinstance(layers, list) else [layers])
        return False
