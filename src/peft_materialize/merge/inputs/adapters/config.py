"""Reads adapter_config.json without importing PEFT."""

import functools
import math
import re
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from peft_materialize.common.errors import MaterializeError


def _is_regex(value: Any) -> bool:
    """Return whether a value is a regular expression, both alone and inside a group, as PEFT uses it."""
    if not isinstance(value, str):
        return False
    try:
        re.compile(f"({value})")
        re.compile(value.lstrip())
    except (re.error, RecursionError, OverflowError):
        has_leading_flags = value.startswith("(?")  # such as (?i), which cannot stand inside a group
        return has_leading_flags and _is_regex(value.partition(")")[2])
    return True


_EMBEDDING_NAMES = ("embed_tokens", "lm_head")
_Number = Annotated[float, Meta(gt=-1e30, lt=1e30)]
_TokenIds = list[Annotated[int, Meta(ge=0, lt=1 << 31)]]
_NAMES = (list[str] | str, "a list of names, or a regular expression")
_PATTERNS = (dict[str, _Number], "a table of regular expressions and numbers")
# Each field's type, and the words for it.
_FIELDS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("peft_type", "task_type", "peft_version", "base_model_name_or_path"), (str, "a text")),
    **dict.fromkeys(("modules_to_save", "target_parameters"), (list[str], "a list of names")),
    "target_modules": _NAMES,
    "exclude_modules": _NAMES,
    "layers_pattern": (list[str] | str, "a name, or a list"),
    "layers_to_transform": (list[int] | int, "a number, or a list of them"),
    "token_indices": (_TokenIds, "a list of token ids"),
    "trainable_token_indices": (_TokenIds | dict[str, _TokenIds], "a list of token ids"),
    "auto_mapping": (dict, "an object"),
}
_LORA_FIELDS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("use_rslora", "use_dora", "lora_bias", "fan_in_fan_out"), (bool, "true or false")),
    "ensure_weight_tying": (bool, "true or false"),
    "r": (Annotated[float, Meta(ge=1, lt=1e30, multiple_of=1)], "a whole number above zero"),
    "lora_alpha": (_Number, "a number"),
    "rank_pattern": _PATTERNS,
    "alpha_pattern": _PATTERNS,
    "init_lora_weights": (bool | str, "true, false or a name"),
}


def _regexes_in(name: str, value: Any) -> Iterable[str]:
    """Return the parts of a field that PEFT takes as regular expressions."""
    if isinstance(value, str):
        return [value] if name in ("target_modules", "exclude_modules", "layers_pattern") else []
    return value if name in ("layers_pattern", "rank_pattern", "alpha_pattern") else []


def _is_valid(name: str, value: Any, kind: Any) -> bool:
    try:
        msgspec.convert(value, kind)
    except (msgspec.ValidationError, OverflowError):
        return False
    return all(map(_is_regex, _regexes_in(name, value)))


def ends_with(name: str, suffixes: Iterable[str]) -> bool:
    """Return whether a dotted name ends in one of the suffixes, as whole parts."""
    return any(name == suffix or name.endswith(f".{suffix}") for suffix in suffixes)


@functools.cache  # EVA writes a key for each module, which is more than re remembers
def _pattern(key: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({key})$")


def pattern_value(patterns: Mapping[str, Any], names: list[str], default: Any, literal: Container[str] = ()) -> Any:
    """Apply PEFT's rule for `rank_pattern` and `alpha_pattern`: the first key that matches the end of a name wins.

    `names` are the module's possible spellings. The `literal` keys are tried on the first alone.
    """
    for key, value in patterns.items():
        if any(map(_pattern(key).match, names[:1] if key in literal else names)):
            return value
    return default


@dataclass(frozen=True)
class AdapterConfig:
    """An adapter's config, whose fields are checked as it is created."""

    values: dict[str, Any]
    label: str

    def __post_init__(self) -> None:
        fields = _FIELDS | _LORA_FIELDS if self.method == "LORA" else _FIELDS
        for name, (kind, expected) in fields.items():
            value = self.values.get(name)
            if value is not None and not _is_valid(name, value, kind):
                raise MaterializeError(f"{self.label}: {name} is {value!r:.80}", f"set it to {expected}")

    def get(self, name: str, default: Any = None) -> Any:
        """Return a field, or the default if it is absent or null."""
        value = self.values.get(name)
        return default if value is None else value

    @property
    def method(self) -> str:
        """PEFT's name for the method, such as "LORA"."""
        return str(self.get("peft_type", "LORA")).upper()

    @property
    def peft_version(self) -> tuple[int, ...] | None:
        """The release of PEFT that saved it, if the config says."""
        match = re.match(r"([0-9]{1,4})\.([0-9]{1,4})\.([0-9]{1,4})", self.get("peft_version", ""))
        return tuple(map(int, match.groups())) if match else None

    @property
    def task(self) -> str | None:
        """The task type, or else the class that the adapter was trained on."""
        return self.get("task_type") or str(self.get("auto_mapping", {}).get("base_model_class") or "") or None

    @property
    def base_note(self) -> str:
        """A clause for messages that says which base the adapter names."""
        named = self.get("base_model_name_or_path")
        return f"the adapter names {named} as its base" if named else "the adapter does not name its base"

    def patterns_matching(self, names: Collection[str]) -> set[str]:
        """Return the keys of `rank_pattern` and `alpha_pattern` that match one of these modules."""
        keys = {*self.get("rank_pattern", {}), *self.get("alpha_pattern", {})}
        return {key for key in keys if any(map(_pattern(key).match, names))}

    def rank(self, names: list[str], literal: Container[str]) -> int | None:
        """Return the rank that the config gives a module. The arguments are those of `pattern_value`."""
        rank = pattern_value(self.get("rank_pattern", {}), names, self.get("r"), literal)
        return None if rank is None else int(rank)

    def scale(self, names: list[str], literal: Container[str], rank: int) -> float:
        """Return the factor of a module's B·A: alpha / r, or alpha / √r for rsLoRA."""
        alpha = pattern_value(self.get("alpha_pattern", {}), names, self.get("lora_alpha"), literal)
        if not alpha:
            raise MaterializeError(
                f"{self.label}: alpha is 0 for {names[0]}, so nothing would be merged", "set the alpha used in training"
            )
        return float(alpha / (math.sqrt(rank) if self.get("use_rslora") else rank))

    def ensures_tying_of(self) -> str | None:
        """Return the field that names the embedding which `ensure_weight_tying` shares with the head, if any does.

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
        """Return whether a module or parameter lies in one of `modules_to_save`."""
        return any(f".{saved}." in f".{name}." for saved in self.get("modules_to_save", []))

    def targets_parameter(self, name: str) -> bool:
        """Return whether `target_parameters` gives this parameter a LoRA."""
        return ends_with(name, self.get("target_parameters", [])) and not self.saves_whole(name)

    def targets_module(self, name: str) -> bool:
        """Return whether PEFT adapts a module, by `target_modules` and the fields that narrow it."""
        if self.saves_whole(name) or self._is_excluded(name):
            return False
        targets = self.get("target_modules", [])
        if isinstance(targets, str):
            return bool(re.fullmatch(targets, name))
        return name in targets or (ends_with(name, targets) and self._in_chosen_layer(name))

    def _is_excluded(self, name: str) -> bool:
        excluded = self.get("exclude_modules", [])
        if isinstance(excluded, str):
            return bool(re.fullmatch(excluded, name))
        return ends_with(name, excluded)

    def _in_chosen_layer(self, name: str) -> bool:
        layers = self.get("layers_to_transform", [])
        if layers == []:
            return True
        holders = self.get("layers_pattern") or [r"(?<=\.)[^.]*"]
        for holder in _as_list(holders):
            match = re.match(rf"(?:.*?\.)??(?:{holder})\.(?P<layer>[0-9]+)\.", name)
            if match:
                return int(match["layer"]) in _as_list(layers)
        return False


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
