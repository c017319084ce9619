"""What the page's fields mean."""

import dataclasses
import shlex
from dataclasses import dataclass, field
from typing import Any

from ..errors import MaterializeError
from ..options.recipe import Recipe, make_recipe

HUB, FOLDER = "Hub repo", "Local folder"


@dataclass(frozen=True)
class Form:
    token: str = field(repr=False)
    base: str
    adapter: str
    kind: str
    destination: str
    scale: float
    public: bool
    overwrite: bool

    def _options(self) -> dict[str, Any]:
        base, adapter, destination = (
            (text or "").strip() or None for text in (self.base, self.adapter, self.destination)
        )
        return {
            "base": base,
            "adapter": adapter,
            "push_to" if self.kind == HUB else "output": destination,
            "scale": None if self.scale == 1 else self.scale,
            "public": (self.public and self.kind == HUB and bool(destination)) or None,
            "overwrite": self.overwrite or None,
        }

    def recipe(self, hub_only: bool, preview: bool) -> Recipe:
        """Every limit of a public page is enforced here, since a request can carry any value for any field."""
        options, token = self._options(), (self.token or "").strip()
        if hub_only and self.kind != HUB:
            raise MaterializeError("this page writes only to the Hub", "give a Hub repo as the destination")
        if not options["adapter"]:
            raise MaterializeError("the adapter is missing", "fill in the Adapter field")
        if not preview and not (options.get("push_to") or options.get("output")):
            raise MaterializeError("the destination is missing", "fill in the Destination field")
        if hub_only and not preview and not token:
            raise MaterializeError("the token is missing", "paste a Hub token that has write access")
        # False keeps the Hub's client from falling back on the token of whoever runs the server.
        recipe = make_recipe(options | {"token": token or (False if hub_only else None), "dry_run": preview})
        return dataclasses.replace(recipe, hub_only=hub_only)

    def command(self) -> str:
        words = ["materialize"]
        for name, value in self._options().items():
            if value is not None:
                words += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
        return shlex.join(words)

    def without_token(self, text: str) -> str:
        """It may have been pasted into another field too."""
        token = (self.token or "").strip()
        return text.replace(token, "***") if len(token) > 3 else text
