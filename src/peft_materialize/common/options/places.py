"""A place that a flag names: a path on this machine, or a URL that fsspec opens."""

import ipaddress
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from peft_materialize.common.errors import MaterializeError

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://.*", re.DOTALL)
_SECRET = re.compile(r"://[^/@]*:.*@|\?.*=")  # a password before the host, or a signature in the query


@dataclass(frozen=True, order=True)
class Url:
    """A URL such as s3://bucket/run. It has the few parts of a Path that name a place, and opens nothing."""

    text: str  # with no slash at the end

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text}/{name}") if name else self

    @property
    def protocol(self) -> str:
        return self.text.partition("://")[0]

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        """A bucket is its own parent, as the root folder is."""
        return Url(self.text.rpartition("/")[0]) if self.text.count("/") > 2 else self

    def is_relative_to(self, other: "Url") -> bool:
        return f"{self.text}/".startswith(f"{other.text}/") and ".." not in self.text.split("/")


Place = Path | Url


def is_url(text: str) -> bool:
    """Return whether a text is a bucket's URL. A file:// URL counts as a path."""
    return bool(_URL.fullmatch(text.strip())) and not text.startswith("file://")


def is_loopback(host: str) -> bool:
    """Return whether a host name or address stands for this machine."""
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host == "localhost"


def as_place(text: str) -> Place:
    """Return the place for a name that we stored, which is a whole path or a URL."""
    return Url(text) if is_url(text) else Path(text)


def as_url(text: str) -> Url:
    """Return a user's URL in its normal form. One that holds a secret is refused, since URLs go into manifests."""
    protocol, _, rest = text.strip().partition("://")
    if _SECRET.search(text):
        raise MaterializeError(
            f"the {protocol}:// URL holds a password or a signature",
            "leave it out, and set the credentials as that storage's own library takes them",
        )
    if not rest.strip("/"):
        raise MaterializeError(f"{protocol}:// names no bucket", f"give a URL like {protocol}://bucket/folder")
    return Url(f"{protocol.lower()}://{re.sub('(?<=.)/{2,}', '/', rest).rstrip('/')}")
