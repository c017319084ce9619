"""The one place that decides whether a name is a path, a URL or a Hub id."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from peft_materialize.common.errors import MaterializeError
from peft_materialize.common.files.disk import is_plain_name
from peft_materialize.common.options.places import Place, Url, as_url, is_url
from peft_materialize.common.options.recipe import Access
from peft_materialize.common.progress import Progress

from .bucket import BucketFolder
from .hub import HubFolder
from .location import LocalFolder, Location

_PART = r"[A-Za-z0-9_](?:[\w.-]{0,94}\w)?"
_HUB_ID = re.compile(
    rf"(?P<repo>{_PART}(?:/{_PART})?)(?P<subfolder>(?:/[^/@]+)*)(?:@(?P<revision>[\w./-]+))?", re.ASCII
)


class HubId(NamedTuple):
    """The parts of a name such as `owner/name/checkpoint-5@main`."""

    repo: str
    subfolder: str
    revision: str | None


def _as_hub_id(text: str) -> HubId | None:
    match = _HUB_ID.fullmatch(text.strip())
    if match and is_plain_name(match["repo"] + match["subfolder"] + "/" + (match["revision"] or "main")):
        return HubId(match["repo"], match["subfolder"].strip("/"), match["revision"])
    return None


def could_be_hub_id(text: str) -> bool:
    """Return whether a name that is no existing path may be looked up on the Hub.

    One that starts with an existing folder is a mistyped path far more often than a repo.
    """
    found = _as_hub_id(text)
    return bool(found and (found.revision or not os.path.isdir(text.partition("/")[0])))  # noqa: PTH112


def resolve(text: str, hub_only: bool = False) -> Place | HubId:
    """Return what a name stands for, with no request made. A path is absolute, keeps its links, and may not exist."""
    if hub_only:
        hub_id = _as_hub_id(text)
        if hub_id:
            return hub_id
        raise MaterializeError(f"{text!r} is not a Hub id", "give one like owner/name or owner/name@revision")
    if is_url(text):
        return as_url(text)
    path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (Path's raises on ~nobody)
    is_path = os.path.exists(path) or not could_be_hub_id(text)  # noqa: PTH110 (Path's raises on a long name)
    if is_path:
        return path
    return _as_hub_id(text) or path


def folder_at(place: Place, progress: Progress) -> Location:
    """Return the folder at a path or a URL. If there is none, it lists nothing."""
    return BucketFolder(place, progress) if isinstance(place, Url) else LocalFolder(place)


def exists(place: Place) -> bool:
    """Return whether something lies at a path or a URL. A bucket that is out of reach counts as empty."""
    if isinstance(place, Path):
        return place.exists()
    with suppress(MaterializeError):
        return bool(BucketFolder(place, Progress()).bucket.entry(place))
    return False


def locate(text: str, access: Access, progress: Progress, by_range: bool = False) -> Location:
    """Open the folder that a name stands for. `by_range` leaves a Hub repo's weights there, as a bucket's are."""
    place = resolve(text, access.hub_only)
    if isinstance(place, HubId):
        return HubFolder(*place, access, progress, by_range)
    if isinstance(place, Url):
        bucket = BucketFolder(place, progress)
        if bucket.names() or bucket.subfolders():
            return bucket
        raise MaterializeError(f"{place}: no such folder", "check the URL")
    path = Path(os.path.realpath(place))
    if path.is_dir():
        return LocalFolder(path)
    if path.exists():
        raise MaterializeError(f"{path} is a file, not a model folder", "pass the folder that holds config.json")
    hint = "check the path"
    if _as_hub_id(text):
        hint += f"; if it is a Hub id, write {text}@main"
    raise MaterializeError(f"{path}: no such file or folder", hint)
