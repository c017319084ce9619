"""Makes the run's system prompt and template variables, such as enable_thinking, the chat template's defaults."""

import json
import re
from collections.abc import Iterator

from peft_materialize.common.findings import Finding, finding
from peft_materialize.common.locations.side_files import PROCESSOR
from peft_materialize.formats.architecture.configs import Config
from peft_materialize.merge.inputs.overlay import Files
from peft_materialize.merge.planning.spec import InputSettings

from .templates import main_template, render, with_each_template

_QUESTION = ("user", "Hello")
_SYSTEM = ("system", "Be brief.")
_CONVERSATION = [_SYSTEM, _QUESTION, ("assistant", "Good day."), ("user", "Goodbye")]
_THINKING_OFF = {"enable_thinking": False}

# A processor's template may take a message only as a list of parts, so the prompt gets the first message's form.
_DEFAULT_SYSTEM = (
    "{%- if messages and messages[0]['role'] != 'system' %}"
    "{%- set messages = [{'role': 'system', 'content': TEXT if messages[0]['content'] is string"
    " else [{'type': 'text', 'text': TEXT}]}] + messages %}"
    "{%- endif %}{{ '' }}"
)
_CHATML = (
    "{%- for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{%- endfor %}"
    "{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{%- endif %}"
)


def with_prompt(files: Files, run: InputSettings) -> tuple[Files, list[Finding]]:
    """Return side files whose templates format a chat as the run did, and a finding for each part that they cannot."""
    defaults = dict(run.template_defaults)
    if run.response_prefix and _ends_prompt(files, run.response_prefix, _THINKING_OFF | defaults):
        defaults = _THINKING_OFF | defaults
    files = _with_defaults(files, defaults)
    if run.system_prompt:
        files = _with_default_system(files, run.system_prompt)
    elif run.system_prompt == "":
        files = _without_default_system(files)
    return files, list(_unserved_parts(files, run))


def _with_defaults(files: Files, defaults: Config) -> Files:
    """Give the template's variables the run's values, unless a request sets them."""
    template = main_template(files) or ""
    prefix = ""
    for name, value in defaults.items():
        if value is not None and name.isidentifier() and re.search(rf"\b{name}\b", template):
            prefix += f"{{%- if {name} is not defined %}}{{%- set {name} = {_literal(value)} %}}{{%- endif %}}"
    if not prefix:
        return files
    return with_each_template(files, lambda text: prefix + "{{ '' }}" + text)


def _literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _with_default_system(files: Files, system: str) -> Files:
    prefix = _DEFAULT_SYSTEM.replace("TEXT", _literal(system))
    changed = with_each_template(files, lambda text: prefix + text)
    return changed if _shows(changed, system) else files


def _without_default_system(files: Files) -> Files:
    """Turn off a ChatML template's own system prompt. A chat with tools or a system message is rendered as ever."""
    has_processor = any(map(PROCESSOR.fullmatch, files))
    if has_processor or not _adds_system_prompt(files) or not _is_chatml(files):
        return files
    condition = "{%- if tools or not messages or messages[0]['role'] == 'system' %}{{ '' }}"
    otherwise = "{{ '' }}{%- else %}" + _CHATML + "{%- endif %}"
    return with_each_template(files, lambda text: condition + text.removesuffix("\n") + otherwise)


def _unserved_parts(files: Files, run: InputSettings) -> Iterator[Finding]:
    """Render the output's template, and name each of the run's settings that it does not show."""
    if run.system_prompt and not _shows(files, run.system_prompt):
        cause = "its chat template takes no system message" if main_template(files) else "it has no chat template"
        message = f"the run had the system prompt {run.system_prompt!r:.80}, and the output does not: {cause}"
        yield finding("prompt-lost", message)
    if run.template_defaults.get("enable_thinking") is False and _ends_prompt(files, "<think>", {}):
        yield finding(
            "prompt-lost", "the run turned thinking off, and the output's chat template always opens a thought"
        )
    if run.is_chatml and not _is_chatml(files):
        yield finding("prompt-differs", "the run used the template chatml, and the output's renders another text")
    elif run.system_prompt == "" and _adds_system_prompt(files):
        yield finding("prompt-differs", "the run had no system prompt, and the output's chat template adds one")
    if run.response_prefix and not _ends_prompt(files, run.response_prefix, {}):
        message = f"the run ended each prompt in {run.response_prefix!r:.80}, and the output's chat template does not"
        yield finding("prompt-differs", message)


def _shows(files: Files, system: str) -> bool:
    """Return whether the template renders the system prompt. Some drop a system message, and some raise."""
    return system.strip() in (render(main_template(files), [_QUESTION]) or "")


def _adds_system_prompt(files: Files) -> bool:
    """Return whether the template has a default system prompt. It then renders a longer text if it is given none."""
    template = main_template(files)
    without_message = render(template, [_QUESTION])
    with_message = render(template, [_SYSTEM, _QUESTION])
    if without_message is None or with_message is None:
        return False
    return len(without_message) > len(with_message.replace(_SYSTEM[1], ""))


def _is_chatml(files: Files) -> bool:
    ours = render(main_template(files), _CONVERSATION, add_generation_prompt=True)
    return _without_spaces(ours) == _without_spaces(render(_CHATML, _CONVERSATION, add_generation_prompt=True))


def _ends_prompt(files: Files, ending: str, variables: Config) -> bool:
    prompt = render(main_template(files), [_QUESTION], **variables | {"add_generation_prompt": True})
    return _without_spaces(prompt).endswith(_without_spaces(ending))


def _without_spaces(text: str | None) -> str:
    return "".join((text or "").split())
