"""Hints are written for the command line. These words fit them to the page, and to what its form holds."""

import re

from peft_materialize.common.options.declaration import flag_of, option_name
from peft_materialize.common.options.recipe import OPTIONS

from .form import ADVANCED, FIELDS, Form

_FLAG = re.compile(r"(?<![\w/.-])--[a-z][a-z-]*")


def _field_of(name: str) -> str | None:
    if name in ("output", "push_to"):
        return '"Destination"'
    if name in FIELDS:
        return f'"{FIELDS[name].label}"' + (", under Advanced" if name in ADVANCED else "")
    return None


def hint_for_page(hint: str, form: Form) -> str:
    """The flags stay, since they are what to add to the command."""
    use_a_token = "use another Hub token" if form.typed_token else 'fill in "Hub token"'
    sentences = [hint.replace("set HF_TOKEN", use_a_token).replace("(HF_TOKEN)", 'in the field "Hub token"')]
    names = [name for name in dict.fromkeys(map(option_name, _FLAG.findall(hint))) if name in OPTIONS]
    sentences += [f"Here, {flag_of(name)} is the field {field}" for name in names if (field := _field_of(name))]
    if absent := [flag_of(name) for name in names if not _field_of(name)]:
        sentences.append(f"Only the command line has {' and '.join(absent)}")
    return ". ".join(sentences) + "."
