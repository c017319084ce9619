"""What the page's fields mean."""

import dataclasses
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.locations.locate import could_be_hub_id, resolve
from peft_materialize.common.options.declaration import Option, flag_of
from peft_materialize.common.options.parsers import parse_path
from peft_materialize.common.options.places import is_url
from peft_materialize.common.options.recipe import OPTIONS, Recipe, make_recipe

HUB, FOLDER = "Hub repo", "Local folder"
FIELDS = {name: one for name, one in OPTIONS.items() if one.label}
ADVANCED = [name for name in FIELDS if name not in ("base", "adapter", "scale", "public", "overwrite")]
_WEB_ADDRESS = re.compile(r"(?:https?:/+[^/]*|hf:/+|(?:www\.)?(?:huggingface|hf)\.co(?=/))/*(?P<path>.*)", re.I)
_COULD_BE_A_TOKEN = re.compile(r"hf_\w{8,}|[\w.=-]{24,}")


def shown_default(one: Option) -> str | bool:
    if isinstance(one.default, tuple):
        return ",".join(f"{item:g}" for item in one.default)
    return one.default if isinstance(one.default, bool) else str(one.default or "")


def _refuse_repo_as_folder(folder: str) -> None:
    for_a_repo = f'for a repo, choose "{HUB}" under "Write to"'
    if address := _WEB_ADDRESS.fullmatch(folder):
        repo = "/".join(re.split("[/?#]", address["path"])[:2]) or "owner/name"
        hint = f"{for_a_repo}, and write {repo}; for a folder, write its path"
    elif (name := folder.rstrip("/")).count("/") == 1 and could_be_hub_id(name):
        hint = f"{for_a_repo}; for a folder, write ./{name}"
    else:
        return
    raise MaterializeError(f"is {folder} a Hub repo, or a folder on this machine?", hint)


@dataclass(frozen=True)
class Form:
    token: str = field(repr=False)
    kind: str
    destination: str
    values: dict[str, Any]  # of FIELDS. Anything else in it is ignored
    accept: tuple[str, ...] = ()  # no field: only the Accept button sets it, for one job

    def choices(self) -> dict[str, Any]:
        """The options that the fields give, where they differ from their defaults."""
        values = {name: self.values.get(name) for name in FIELDS}
        values["push_to" if self.kind == HUB else "output"] = self.destination
        values = {name: value.strip() if isinstance(value, str) else value for name, value in values.items()}
        given = {name: value for name, value in values.items() if value not in ("", None, shown_default(OPTIONS[name]))}
        return {name: value for name, value in given.items() if name != "public" or "push_to" in given}

    @property
    def typed_token(self) -> str:
        return (self.token or "").strip()

    def recipe(self, hub_only: bool, preview: bool) -> Recipe:
        """Every limit of a public page is enforced here, since a request can carry any value for any field."""
        options = self.choices()
        if hub_only and self.kind != HUB:
            raise MaterializeError("this page writes only to the Hub", "give a Hub repo as the destination")
        if not options.get("adapter"):
            raise MaterializeError("the adapter is missing", "fill in the Adapter field")
        if not preview and not (options.get("push_to") or options.get("output")):
            raise MaterializeError("the destination is missing", "fill in the Destination field")
        if isinstance(scale := self.values.get("scale"), str) and not scale.strip():
            raise MaterializeError("the scale is empty", "give a number; 1 is the model as trained")
        _refuse_repo_as_folder(options.get("output", ""))
        if hub_only and options.get("push_to") and not self.typed_token:
            raise MaterializeError("the token is missing", "paste a Hub token that has write access")
        # False keeps the Hub's client from falling back on the token of whoever runs the server.
        token = self.typed_token or (False if hub_only else None)
        recipe = make_recipe(options | {"token": token, "dry_run": preview, "accept": self.accept or None})
        return dataclasses.replace(recipe, hub_only=hub_only)

    def warnings(self) -> list[str]:
        """For a form that gives a recipe. A slip of the finger is more likely here than such a scale."""
        scale = float(self.choices().get("scale", 1))
        return [f"the scale is {scale:g}, as typed; 1 is the model as trained"] if abs(scale) > 2 else []

    def command(self, recipe: Recipe) -> str:
        """Its paths are absolute, since the user's terminal is not in the server's folder."""
        options = self.choices()
        for name in options.keys() & {"base", "adapter"}:
            if not recipe.hub_only and isinstance(place := resolve(options[name].removeprefix("file://")), Path):
                options[name] = place
        if "output" in options and not is_url(options["output"]):
            options["output"] = parse_path(options["output"], "--output")
        words = ["materialize"]
        for name, value in [*options.items(), *(("accept", code) for code in self.accept)]:
            if value is True:
                words.append(flag_of(name))
            else:  # a value that starts with a dash would be read as a flag
                words += [f"{flag_of(name)}={value}"] if str(value).startswith("-") else [flag_of(name), str(value)]
        return shlex.join([*words, "--dry-run"] if recipe.dry_run else words)

    def hide_token(self, text: str) -> str:
        """It may have been pasted into another field too. A short word in its field is no secret, and stays."""
        return text.replace(self.typed_token, "***") if _COULD_BE_A_TOKEN.fullmatch(self.typed_token) else text
