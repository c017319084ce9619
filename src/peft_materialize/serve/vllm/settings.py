"""`--model-loader-extra-config`: the options of a merge, and the few that belong to the server."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.locations.location import pinned
from peft_materialize.common.options.declaration import declared, option, option_name, parse_options
from peft_materialize.common.options.parsers import Several, parse_path, parse_place, parse_text
from peft_materialize.common.options.places import Place, Url
from peft_materialize.serve.merges import Options


def parse_folder(value: Any, flag: str) -> Path:
    """Parse the path of a folder that exists."""
    path = parse_path(value, flag)
    if not path.is_dir():
        raise MaterializeError(f"{flag}: {path} is not a folder", "give the folder that holds the checkpoints")
    return path


def parse_root(value: Any, flag: str) -> Place:
    """Parse a value of --allow-adapters: a URL, or a folder that exists."""
    place = parse_place(value, flag)
    if isinstance(place, Url):
        return place
    return parse_folder(value, flag)


@dataclass(frozen=True)
class ServerSettings:
    """The settings that belong to the server, and to no merge."""

    allow_adapters: tuple[Place, ...] = option(
        (), Several(parse_root), "turn swapping on, for checkpoints below this folder or URL; can be repeated", "DIR"
    )
    base_label: str | None = option(None, parse_text, None)  # what the user called a base that is given as a folder
    names_folder: Path | None = option(None, parse_folder, None)  # where the merges' served names are made


def read_settings(extra_config: Any, model_config: Any) -> tuple[Options, ServerSettings]:
    """Split the extra config into the merge's options and the server's settings.

    The base, and whether its code may run, default to what vLLM was told.
    """
    if not isinstance(extra_config, dict):
        raise MaterializeError("--model-loader-extra-config is not a JSON object", 'write {"adapter": "CHECKPOINT"}')
    options = {option_name(name): value for name, value in extra_config.items()}
    known = declared(ServerSettings)
    own = parse_options(known, {name: options.pop(name) for name in known if name in options})
    revision = None if Path(model_config.model).is_dir() else model_config.revision
    defaults = {"base": pinned(model_config.model, revision), "trust_remote_code": model_config.trust_remote_code}
    merge_options = {name: value for name, value in (defaults | options).items() if value is not None}
    return merge_options, ServerSettings(**own)
