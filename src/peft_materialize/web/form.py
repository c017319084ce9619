"""Turns the page's fields into a recipe, and into the same command for a terminal."""

import dataclasses
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.digests import digest_of
from peft_materialize.common.locations.locate import resolve
from peft_materialize.common.options.declaration import Option, flag_of
from peft_materialize.common.options.parsers import parse_path
from peft_materialize.common.options.places import is_url
from peft_materialize.common.options.recipe import OPTIONS, Recipe, make_recipe

# The two choices of "Write to".
HUB = "Hub repo"
FOLDER = "Local folder"
# The options that have a field on the page.
FIELDS = {name: option for name, option in OPTIONS.items() if option.label}
ADVANCED = [name for name in FIELDS if name not in ("base", "adapter", "scale", "public", "overwrite")]
_DESTINATION_OPTIONS = ("output", "push_to", "public", "overwrite")
_WEB_ADDRESS = re.compile(r"(?:https?:/+[^/]*|hf:/+|(?:www\.)?(?:huggingface|hf)\.co(?=/))/*(?P<path>.*)", re.I)
_COULD_BE_A_TOKEN = re.compile(r"hf_\w{8,}|[\w.=-]{24,}")


def shown_default(option: Option) -> str | bool:
    """Return an option's default as its field shows it."""
    if isinstance(option.default, bool):
        return option.default
    if isinstance(option.default, tuple):
        return ",".join(f"{item:g}" for item in option.default)
    return str(option.default or "")


def _is_repo_name(name: str) -> bool:
    """Return whether a name has the form owner/name, whatever folders exist."""
    try:
        resolve(name, hub_only=True)
    except MaterializeError:
        return False
    return name.count("/") == 1


def _refuse_repo_as_folder(folder: str) -> None:
    """Raise a question if a local destination looks like a Hub repo, since the user may have missed "Write to"."""
    for_a_repo = f'for a repo, choose "{HUB}" under "Write to"'
    address = _WEB_ADDRESS.fullmatch(folder)
    name = folder.rstrip("/")
    if address:
        repo = "/".join(re.split("[/?#]", address["path"])[:2]) or "owner/name"
        hint = f"{for_a_repo}, and write {repo}; for a folder, write its path"
    elif _is_repo_name(name):
        hint = f"{for_a_repo}; for a folder, write ./{name}"
    else:
        return
    raise MaterializeError(f"is {folder} a Hub repo, or a folder on this machine?", hint)


@dataclass(frozen=True)
class Form:
    """The page's fields at the moment when a button was pressed."""

    token: str = field(repr=False)
    kind: str  # HUB or FOLDER
    destination: str
    values: dict[str, Any]  # by the names in FIELDS. Any other key is ignored
    accept: tuple[str, ...] = ()  # the codes that the Accept button has let pass. No field sets them

    def choices(self) -> dict[str, Any]:
        """Return the options that the fields give, where they differ from their defaults."""
        values = {name: self.values.get(name) for name in FIELDS}
        values["push_to" if self.kind == HUB else "output"] = self.destination
        values = {name: value.strip() if isinstance(value, str) else value for name, value in values.items()}
        given = {name: value for name, value in values.items() if value not in ("", None, shown_default(OPTIONS[name]))}
        if "push_to" not in given:
            given.pop("public", None)
        return given

    def digest(self) -> str:
        """Return an id that is equal for two forms with the same options. It leaves the token out."""
        return digest_of(self.choices())

    def model_digest(self) -> str:
        """Return an id that is equal for two forms that ask for the same model, wherever they write it."""
        return digest_of({name: value for name, value in self.choices().items() if name not in _DESTINATION_OPTIONS})

    @property
    def typed_token(self) -> str:
        """The token without the spaces that pasting may add."""
        return (self.token or "").strip()

    def recipe(self, hub_only: bool, preview: bool) -> Recipe:
        """Return the recipe for a merge or a preview, or raise if the form is incomplete.

        Every limit of a `--hub-only` page is enforced here, since a request can carry any value for any field.
        """
        options = self.choices()
        if hub_only and self.kind != HUB:
            raise MaterializeError("this page writes only to the Hub", "give a Hub repo as the destination")
        if not options.get("adapter"):
            raise MaterializeError("the adapter is missing", "fill in the Adapter field")
        if not preview and not (options.get("push_to") or options.get("output")):
            raise MaterializeError("the destination is missing", "fill in the Destination field")
        scale = self.values.get("scale")
        if isinstance(scale, str) and not scale.strip():
            raise MaterializeError("the scale is empty", "give a number; 1 is the model as trained")
        _refuse_repo_as_folder(options.get("output", ""))
        if hub_only and options.get("push_to") and not self.typed_token:
            raise MaterializeError("the token is missing", "paste a Hub token that has write access")
        # False keeps the Hub's client from falling back on the token of whoever runs the server.
        token = self.typed_token or (False if hub_only else None)
        recipe = make_recipe(options | {"token": token, "dry_run": preview, "accept": self.accept or None})
        return dataclasses.replace(recipe, hub_only=hub_only)

    def warnings(self) -> list[str]:
        """Return warnings about a valid form. On a page, a large scale is more likely a typing error than meant."""
        scale = float(self.choices().get("scale", 1))
        return [f"the scale is {scale:g}, as typed; 1 is the model as trained"] if abs(scale) > 2 else []

    def command(self, recipe: Recipe) -> str:
        """Return the same job as a shell command. Its paths are absolute, since the user's terminal is elsewhere."""
        options = self.choices()
        for name in options.keys() & {"base", "adapter"}:
            place = None if recipe.hub_only else resolve(options[name].removeprefix("file://"))
            if isinstance(place, Path):
                options[name] = place
        if "output" in options and not is_url(options["output"]):
            options["output"] = parse_path(options["output"], "--output")
        words = ["materialize"]
        for name, value in [*options.items(), *(("accept", code) for code in self.accept)]:
            if value is True:
                words.append(flag_of(name))
            elif str(value).startswith("-"):  # as a word of its own, it would be read as a flag
                words.append(f"{flag_of(name)}={value}")
            else:
                words += [flag_of(name), str(value)]
        if recipe.dry_run:
            words.append("--dry-run")
        return shlex.join(words)

    def hide_token(self, text: str) -> str:
        """Mask the token, which may have been pasted into another field too. A short word is no secret, and stays."""
        return text.replace(self.typed_token, "***") if _COULD_BE_A_TOKEN.fullmatch(self.typed_token) else text
