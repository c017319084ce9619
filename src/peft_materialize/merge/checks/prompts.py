"""The texts that the logit check runs."""

import json
import re
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.text import decode, read_bytes

_HINT = 'write each prompt as "..." or {"prompt": "..."}'
PROMPTS = (
    "The committee met on Tuesday and decided, after a long debate, to postpone the vote until spring.",
    "Question: A train covers 120 km in 1.5 hours. What is its average speed? Answer: 120 / 1.5 = 80 km per hour.",
    "def median(values):\n    ordered = sorted(values)\n    return ordered[len(ordered) // 2]",
    "Explain in two sentences why the sky is blue. Sunlight scatters off air molecules, and blue scatters most.",
    "Il pleuvait depuis trois jours, et personne ne savait quand le pont serait rouvert.",
    "Write a short, friendly reply to a customer whose parcel arrived late. I'm sorry for the wait!",
)


def read_prompts(path: Path | None) -> list[str]:
    """Read one prompt a line. A .jsonl line, or an item of a .json list, is a string or an object with a `prompt`."""
    if path is None:
        return list(PROMPTS)
    text = decode(read_bytes(path), path)
    suffix = path.suffix.lower()
    items: Any = [line for line in re.split(r"\r\n?|\n", text) if line.strip()]
    if suffix == ".jsonl":
        items = [_parse(line, f"{path}: prompt {number}") for number, line in enumerate(items, 1)]
    elif suffix == ".json":
        items = _parse(text, str(path))
    if not isinstance(items, list):
        raise MaterializeError(f"{path} does not hold a list", 'write ["a prompt", "another"]')
    prompts: list[Any] = [item.get("prompt", item.get("text")) if isinstance(item, dict) else item for item in items]
    for number, prompt in enumerate(prompts, 1):
        if not isinstance(prompt, str) or not prompt.strip():
            raise MaterializeError(f"{path}: prompt {number} is empty, or is no text", _HINT)
    if not prompts:
        raise MaterializeError(f"{path} holds no prompt", "write one prompt on each line")
    return [prompt.strip() for prompt in prompts]


def _parse(text: str, label: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise MaterializeError(f"{label} is not valid JSON: {error}", _HINT) from error
