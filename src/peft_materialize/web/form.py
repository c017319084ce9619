"""What the page's fields mean."""

import dataclasses
import shlex
from dataclasses import dataclass, field
from typing import Any

from ..errors import MaterializeError
from ..options.declaration import Option, flag_of
from ..options.recipe import OPTIONS, Recipe, make_recipe
from ..sources.locate import could_be_hub_id

HUB, FOLDER = "Hub repo", "Local folder"
FIELDS = {name: one for name, one in OPTIONS.items() if one.label}
ADVANCED = [name for name in FIELDS if name not in ("base", "adapter", "scale", "public", "overwrite")]


def shown_default(one: Option) -> str | bool:
    if isinstance(one.default, tuple):
        return ",".join(f"{item:g}" for item in one.default)
    return one.default if isinstance(one.default, bool) else str(one.default or "")


@dataclass(frozen=True)
class Form:
    token: str = field(repr=False)
    kind: str
    destination: str
    values: dict[str, Any]  # of FIELDS. Anything else in it is ignored

    def _options(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        values = {name: self.values.get(name) for name in FIELDS}
        values["push_to" if self.kind == HUB else "output"] = self.destination
        values = {name: value.strip() if isinstance(value, str) else value for name, value in values.items()}
        given = {name: value for name, value in values.items() if value not in ("", None, shown_default(OPTIONS[name]))}
        return {name: value for name, value in given.items() if name != "public" or "push_to" in given}

    def recipe(self, hub_only: bool, preview: bool) -> Recipe:
        """Every limit of a public page is enforced here, since a request can carry any value for any field."""
        options, token = self._options(), (self.token or "").strip()
        if hub_only and self.kind != HUB:
            raise MaterializeError("this page writes only to the Hub", "give a Hub repo as the destination")
        if not options.get("adapter"):
            raise MaterializeError("the adapter is missing", "fill in the Adapter field")
        if not preview and not (options.get("push_to") or options.get("output")):
            raise MaterializeError("the destination is missing", "fill in the Destination field")
        if isinstance(scale := self.values.get("scale"), str) and not scale.strip():
            raise MaterializeError("the scale is empty", "give a number; 1 is the model as trained")
        if (folder := options.get("output", "")).count("/") == 1 and could_be_hub_id(folder):
            raise MaterializeError(
                f"is {folder} a Hub repo, or a folder on this machine?",
                f'for a repo, choose "{HUB}" under "Write to"; for a folder, write ./{folder}',
            )
        if hub_only and options.get("push_to") and not token:
            raise MaterializeError("the token is missing", "paste a Hub token that has write access")
        # False keeps the Hub's client from falling back on the token of whoever runs the server.
        recipe = make_recipe(options | {"token": token or (False if hub_only else None), "dry_run": preview})
        return dataclasses.replace(recipe, hub_only=hub_only)

    def warnings(self) -> list[str]:
        """For a form that gives a recipe. A slip of the finger is more likely here than such a scale."""
        scale = float(self._options().get("scale", 1))
        return [f"the scale is {scale:g}, as typed; 1 is the model as trained"] if abs(scale) > 2 else []

    def command(self, preview: bool = False) -> str:
        words = ["materialize"]
        for name, value in self._options().items():
            if value is True:
                words.append(flag_of(name))
            else:  # a value that starts with a dash would be read as a flag
                words += [f"{flag_of(name)}={value}"] if str(value).startswith("-") else [flag_of(name), str(value)]
        return shlex.join([*words, "--dry-run"] if preview else words)

    def hide_token(self, text: str) -> str:
        """It may have been pasted into another field too."""
        token = (self.token or "").strip()
        return text.replace(token, "***") if len(token) > 3 else text
