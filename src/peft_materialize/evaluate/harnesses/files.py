"""Reading score files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.text import refuse_lfs_pointer

TIME = r"\d{4}-\d\d-\d\dT[\d.-]+"


def _open(path: Path) -> Any:
    with path.open("rb") as file:
        refuse_lfs_pointer(start := file.read(64), path)
    return path.open(encoding=json.detect_encoding(start), errors="replace")


def json_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """One line is in memory at a time."""
    with _open(path) as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                try:
                    content = json.loads(line)
                except (ValueError, RecursionError) as error:
                    raise MaterializeError(f"{path}, line {number}, is not valid JSON") from error
                if not isinstance(content, dict):
                    raise MaterializeError(f"{path}, line {number}, is not a JSON object")
                yield number, content


def json_object(path: Path) -> dict[str, Any]:
    """Empty for other JSON, since a file of the user's may have a name like a harness's."""
    with _open(path) as file:
        try:
            content = json.load(file)
        except (ValueError, RecursionError) as error:
            raise MaterializeError(f"{path} is not valid JSON") from error
    return content if isinstance(content, dict) else {}


def leaves(value: Any, name: str = "") -> dict[str, Any]:
    """Nested objects as one, with keys like `eval/loss`."""
    if not isinstance(value, dict):
        return {name: value}
    parts = (leaves(item, f"{name}/{key}" if name else key) for key, item in value.items())
    return {key: leaf for part in parts for key, leaf in part.items()}


def text_of(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def messages_text(prompt: Any) -> str:
    """A prompt that may be a list of chat messages, without the ids that differ from run to run."""
    if not isinstance(prompt, list):
        return text_of(prompt)
    return "\n".join(text_of(one.get("content") if isinstance(one, dict) else one) for one in prompt)
