"""Serving the system prompt that a trainer kept in its arguments: it becomes the chat template's default."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.files.text import decode, json_bytes
from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.location import Subfolder
from peft_materialize.common.locations.side_files import side_object

from .overlay import Files
from .tokenizer import has_template
from .trainers import TRAINERS
from .trainers.format import Prompt

_IN_JSON = ("tokenizer_config.json", "processor_config.json", "chat_template.json")
# A processor's template may take a message only as a list of parts, so the prompt gets the first message's form.
_PREFIX = (
    "{%- if messages and messages[0]['role'] != 'system' %}"
    "{%- set messages = [{'role': 'system', 'content': TEXT if messages[0]['content'] is string"
    " else [{'type': 'text', 'text': TEXT}]}] + messages %}"
    "{%- endif %}{{ '' }}"
)


def read_prompt(folders: Iterable[Subfolder]) -> Prompt | None:
    """Of several folders, the last one's word counts."""
    found = [prompt for folder in folders for trainer in TRAINERS if (prompt := trainer.read_prompt(folder))]
    return found[-1] if found else None


def _with_default(template: str, system: str) -> str:
    return _PREFIX.replace("TEXT", json.dumps(system, ensure_ascii=False)) + template


def _shows(template: str, system: str) -> bool:
    """Some templates drop a system message, or raise."""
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


def _templates(files: Files) -> Iterator[tuple[str, str]]:
    for name, file in files.items():
        if name.endswith(".jinja") and "chat_template" in name:
            yield name, file.decode() if isinstance(file, bytes) else decode(file.read(0, file.size), file.label)
        elif name in _IN_JSON and isinstance(template := side_object(files, name).get("chat_template"), str):
            yield name, template


def unserved_parts(prompt: Prompt | None, *side_files: Mapping[str, InputFile]) -> Iterator[Finding]:
    """`side_files` are those that the output's are made of."""
    if prompt and prompt.not_served:
        yield finding("prompt-differs", f"{prompt.label} names {prompt.not_served}. The output lacks it")
    elif prompt and prompt.is_chat and not prompt.system and not any(map(has_template, side_files)):
        message = f"{prompt.label} names a chat template of the trainer's own, and the output has none"
        yield finding("prompt-differs", message)


def with_prompt(files: Files, prompt: Prompt | None) -> tuple[Files, list[Finding]]:
    """The side files that give the run's system prompt, or else a finding."""
    if prompt is None or not prompt.system:
        return files, []
    templates = dict(_templates(files))
    changed = {name: _with_default(template, prompt.system) for name, template in templates.items()}
    if not changed or not all(_shows(template, prompt.system) for template in changed.values()):
        cause = "its chat template takes no system message" if changed else "it has no chat template to put that in"
        message = f"{prompt.label} has the system prompt {prompt.system!r:.80}, and the output does not: {cause}"
        return files, [finding("prompt-lost", message)]
    written = {
        name: json_bytes(side_object(files, name) | {"chat_template": text}) if name in _IN_JSON else text.encode()
        for name, text in changed.items()
    }
    return files | written, []
