"""Reads, renders and replaces the chat templates among a model's side files."""

from collections.abc import Callable
from typing import Any

from peft_materialize.common.files.digests import digest_of
from peft_materialize.common.files.memo import Memo
from peft_materialize.common.files.text import json_bytes
from peft_materialize.common.locations.side_files import side_object
from peft_materialize.merge.inputs.overlay import Files
from peft_materialize.merge.inputs.tokenizer import MEMO_FOLDER, SideFiles, chat_template, content_of

_JSON_WITH_TEMPLATE = ("tokenizer_config.json", "processor_config.json", "chat_template.json")
# Rendering needs transformers, whose import takes longer than a small merge.
_RENDERED: Memo[Any] = Memo(MEMO_FOLDER, "answer", object)
END_OF_TEXT = "<the tokenizer's end token>"  # stands for `eos_token` in a rendered text


def main_template(files: SideFiles) -> str | None:
    """Return the template that a chat gets: the tokenizer's default one, or else the processor's."""
    template = _default_of(chat_template(files))
    if template:
        return template
    stated = (_default_of(side_object(files, name).get("chat_template")) for name in _JSON_WITH_TEMPLATE)
    return next(filter(None, stated), None)


def _default_of(template: Any) -> str | None:
    if isinstance(template, list):  # named templates
        named = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
        template = named.get("default")
    return template if isinstance(template, str) else None


def with_each_template(files: Files, change: Callable[[str], str]) -> Files:
    """Return the side files with `change` applied to every copy of a chat template."""
    result = dict(files)
    for name in files:
        if name.endswith(".jinja") and "chat_template" in name:
            result[name] = change(content_of(files, name).decode(errors="replace")).encode()
        elif name in _JSON_WITH_TEMPLATE:
            settings = side_object(files, name)
            if settings.get("chat_template"):
                result[name] = json_bytes(settings | {"chat_template": _changed(settings["chat_template"], change)})
    return result


def _changed(template: Any, change: Callable[[str], str]) -> Any:
    if isinstance(template, list):
        return [_changed(entry, change) for entry in template]
    if isinstance(template, dict):
        return template | {"template": _changed(template.get("template"), change)}
    return change(template) if isinstance(template, str) else template


def render(template: str | None, chat: list[tuple[str, str]], **variables: Any) -> str | None:
    """Render (role, text) pairs, or return None if the template cannot. The start token is left out."""
    if template is None:
        return None
    key = digest_of(["rendered", template, chat, variables])
    text: str | None = _RENDERED.recall_or_compute(key, lambda: _render(template, chat, variables))
    return text


def _render(template: str, chat: list[tuple[str, str]], variables: dict[str, Any]) -> str | None:
    from transformers.utils.chat_template_utils import render_jinja_template

    as_text = [{"role": role, "content": text} for role, text in chat]
    # A processor's template may take a message only as a list of parts.
    as_parts = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in chat]
    for messages in (as_text, as_parts):
        chats: Any = [messages]
        try:
            [text], _ = render_jinja_template(
                chats, chat_template=template, bos_token="", eos_token=END_OF_TEXT, **variables
            )
        except Exception:  # a template raises whatever it likes
            continue
        if chat[-1][1] in text:
            return str(text)
    return None
