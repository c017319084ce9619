"""Serves the system prompt that a trainer kept in its arguments, by making it the chat template's default."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.files.text import json_bytes
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.side_files import side_object

from .overlay import Files
from .tokenizer import content_of, has_template
from .trainers.trainer import Prompt

_JSON_WITH_TEMPLATE = ("tokenizer_config.json", "processor_config.json", "chat_template.json")
# A processor's template may take a message only as a list of parts, so the prompt gets the first message's form.
_DEFAULT_SYSTEM = (
    "{%- if messages and messages[0]['role'] != 'system' %}"
    "{%- set messages = [{'role': 'system', 'content': TEXT if messages[0]['content'] is string"
    " else [{'type': 'text', 'text': TEXT}]}] + messages %}"
    "{%- endif %}{{ '' }}"
)


def unserved_parts(prompt: Prompt | None, *side_files: Mapping[str, InputFile]) -> Iterator[Finding]:
    """Name what the trainer put around its samples and the output cannot. `side_files` are the output's sources."""
    if prompt is None:
        return
    if prompt.not_served:
        yield finding("prompt-differs", f"{prompt.label} names {prompt.not_served}. The output lacks it")
    elif prompt.is_chat and not prompt.system and not any(map(has_template, side_files)):
        message = f"{prompt.label} names a chat template of the trainer's own, and the output has none"
        yield finding("prompt-differs", message)


def with_system_prompt(files: Files, system: str | None) -> tuple[Files, list[Finding]]:
    """Return side files whose templates give this system prompt by default, or else the same files and a finding."""
    if not system:
        return files, []
    prefix = _DEFAULT_SYSTEM.replace("TEXT", json.dumps(system, ensure_ascii=False))
    changed = {name: prefix + template for name, template in _templates(files)}
    if changed and all(_shows(template, system) for template in changed.values()):
        return _with_templates(files, changed), []
    cause = "its chat template takes no system message" if changed else "it has no chat template to put that in"
    message = f"the run had the system prompt {system!r:.80}, and the output does not: {cause}"
    return files, [finding("prompt-lost", message)]


def _templates(files: Files) -> Iterator[tuple[str, str]]:
    """Yield each chat template, with the name of the file that holds it."""
    for name in files:
        if name.endswith(".jinja") and "chat_template" in name:
            yield name, content_of(files, name).decode(errors="replace")
        elif name in _JSON_WITH_TEMPLATE:
            template = side_object(files, name).get("chat_template")
            if isinstance(template, str):
                yield name, template


def _with_templates(files: Files, templates: dict[str, str]) -> Files:
    result = dict(files)
    for name, template in templates.items():
        if name in _JSON_WITH_TEMPLATE:
            result[name] = json_bytes(side_object(files, name) | {"chat_template": template})
        else:
            result[name] = template.encode()
    return result


def _shows(template: str, system: str) -> bool:
    """Return whether the template renders the system prompt. Some drop a system message, and some raise."""
    from transformers.utils.chat_template_utils import render_jinja_template

    for content in ("Hello", [{"type": "text", "text": "Hello"}]):
        chat: Any = [[{"role": "user", "content": content}]]
        try:
            [text], _ = render_jinja_template(chat, chat_template=template, bos_token="", eos_token="")
        except Exception:  # a template raises whatever it likes
            continue
        if system.strip() in text:
            return True
    return False
