"""lm-eval's --use_cache is not keyed by the model, so it would give each checkpoint the first one's answers."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import yaml

from ...errors import MaterializeError
from ...storage.text import read_bytes

_LM_EVAL = re.compile(r"\blm[-_]eval\b")
_OF_ONE_ROW = re.compile(r"\{(results|name)\}|MATERIALIZE_(RESULTS|NAME)")


def _values(flags: str, arguments: str) -> list[str]:
    """Found in the joined arguments, since the whole command may be one word for a shell."""
    return re.findall(rf"[\s\0](?:{flags})[\s\0=]+([^\s\0][^\0]*?)(?=\0|\s+-|$)", arguments)


def refuse_shared_cache(command: Sequence[str]) -> None:
    text = "\0".join(command)
    for start in _LM_EVAL.finditer(text):
        _check(re.split(r"\s[|&]|;\s", text[start.end() :])[0])  # a shell's next command has flags of its own


def _check(arguments: str) -> None:
    caches = _values(r"--use[-_]?c?a?c?h?e?|-c", arguments)  # argparse takes any prefix
    for name in _values("--config|-C", arguments):
        with suppress(OSError, MaterializeError, yaml.YAMLError, AttributeError):  # lm-eval will say what is wrong
            caches.append(yaml.safe_load(read_bytes(Path(name))).get("use_cache"))
    if shared := next((cache for cache in caches if cache and not _OF_ONE_ROW.search(str(cache))), None):
        raise MaterializeError(
            f"lm-eval's use_cache {shared} would give every checkpoint the first one's answers",
            "drop it, or write --use_cache {results}/cache",
        )
