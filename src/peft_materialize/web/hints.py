"""Adapts a hint, which is written for the command line, to the page and its fields."""

import re

from peft_materialize.common.options.declaration import flag_of, option_name
from peft_materialize.common.options.recipe import OPTIONS

from .form import ADVANCED, FIELDS, Form

_FLAG = re.compile(r"(?<![\w/.-])--[a-z][a-z-]*")


def _field_of(name: str) -> str | None:
    """Return the words that point to an option's field, or None if the page has no field for it."""
    if name in ("output", "push_to"):
        return '"Destination"'
    if name in ADVANCED:
        return f'"{FIELDS[name].label}", under Advanced'
    if name in FIELDS:
        return f'"{FIELDS[name].label}"'
    return None


def hint_for_page(hint: str, form: Form) -> str:
    """Return the hint, followed by the field for each flag in it. The flags stay, for the command that is shown."""
    use_a_token = "use another Hub token" if form.typed_token else 'fill in "Hub token"'
    sentences = [hint.replace("set HF_TOKEN", use_a_token).replace("(HF_TOKEN)", 'in the field "Hub token"')]
    flags_without_field = []
    for name in dict.fromkeys(map(option_name, _FLAG.findall(hint))):
        field = _field_of(name)
        if field:
            sentences.append(f"Here, {flag_of(name)} is the field {field}")
        elif name in OPTIONS:
            flags_without_field.append(flag_of(name))
    if flags_without_field:
        sentences.append(f"Only the command line has {' and '.join(flags_without_field)}")
    return ". ".join(sentences) + "."
