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
    """Yield each line's number and object. One line is in memory at a time."""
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
    """Return the file's object, or an empty one for other JSON: a user's file may have a name like a harness's."""
    with _open(path) as file:
        try:
            content = json.load(file)
        except (ValueError, RecursionError) as error:
            raise MaterializeError(f"{path} is not valid JSON") from error
    return content if isinstance(content, dict) else {}


def leaves(value: Any, name: str = "") -> dict[str, Any]:
    """Flatten nested objects into one, with keys like `eval/loss`."""
    if not isinstance(value, dict):
        return {name: value}
    parts = (leaves(item, f"{name}/{key}" if name else key) for key, item in value.items())
    return {key: leaf for part in parts for key, leaf in part.items()}


def text_of(value: Any) -> str:
    """Return any logged value as text."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def messages_text(prompt: Any) -> str:
    """Return the text of a prompt that may be a list of chat messages, without the messages' own ids."""
    if not isinstance(prompt, list):
        return text_of(prompt)
    return "\n".join(text_of(part.get("content") if isinstance(part, dict) else part) for part in prompt)
