"""lm-eval's caches are not keyed by the model, so each checkpoint would get the first one's answers or prompts."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.text import read_bytes

_LM_EVAL = re.compile(r"\blm[-_]eval\b")
_OF_ONE_ROW = re.compile(r"\{results\}|MATERIALIZE_RESULTS")  # {name} will not do, as it repeats across runs


def _values(flags: str, arguments: str) -> list[str]:
    """Found in the joined arguments, since the whole command may be one word for a shell."""
    return re.findall(rf"[\s\0](?:{flags})[\s\0=]+([^\s\0][^\0]*?)(?=\0|\s+-|$)", arguments)


def refuse_shared_cache(command: Sequence[str]) -> None:
    """Raise if lm-eval, in the command or in its config file, is given a cache that rows would share."""
    text = "\0".join(command)
    for start in _LM_EVAL.finditer(text):
        _check(re.split(r"\s[|&]|;\s", text[start.end() :])[0])  # a shell's next command has flags of its own


def _check(arguments: str) -> None:
    configs = list(filter(None, map(_read_config, _values("--config|-C", arguments))))

    def settings(flags: str, key: str) -> list[Any]:
        return [*_values(flags, arguments), *(config.get(key) for config in configs)]

    def is_on(flag: str, key: str) -> bool:
        return bool(re.search(rf"[\s\0]{flag}", arguments)) or any(config.get(key) for config in configs)

    caches = settings(r"--use[-_]?c?a?c?h?e?|-c", "use_cache")  # argparse takes any prefix
    if shared := next((cache for cache in caches if cache and not _OF_ONE_ROW.search(str(cache))), None):
        raise MaterializeError(
            f"lm-eval's use_cache {shared} would give every checkpoint the first one's answers",
            "drop it, or write --use_cache {results}/cache",
        )
    reuses_prompts = is_on(r"--cache[-_]r\w*(?![\s\0=]+(refresh|delete))(?!\w)", "cache_requests")
    if reuses_prompts and is_on("--apply[-_]chat", "apply_chat_template"):
        raise MaterializeError(
            "lm-eval's cache_requests would give every checkpoint prompts in the first one's chat template", "drop it"
        )


def _read_config(name: str) -> dict[str, Any] | None:
    with suppress(OSError, MaterializeError, yaml.YAMLError):  # lm-eval will say what is wrong
        if isinstance(config := yaml.safe_load(read_bytes(Path(name))), dict):
            return config
    return None
