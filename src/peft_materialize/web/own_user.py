"""Keeps the machine's other users off a page that works with our files and our Hub login. They reach loopback too."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from starlette.responses import PlainTextResponse

_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
_ESTABLISHED = "01"


class _Socket(NamedTuple):
    port: int
    peer_port: int
    is_open: bool
    user: int  # the owner's uid. It is 0 once it is closed, whoever opened it


def _sockets() -> Iterator[_Socket]:
    """Yield this machine's TCP sockets. Only Linux lists them, so elsewhere there are none."""
    for table in filter(Path.exists, _TABLES):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            port, peer_port = (int(address.rpartition(":")[2], 16) for address in fields[1:3])
            yield _Socket(port, peer_port, fields[3] == _ESTABLISHED, int(fields[7]))


def is_own_user(client_port: int, server_port: int) -> bool:
    """Return whether a connection comes from our own user or from root. An SSH tunnel belongs to whoever logged in."""
    sockets = list(_sockets())
    client_ends = [end for end in sockets if (end.port, end.peer_port) == (client_port, server_port)]
    if client_ends:
        return all(end.is_open and end.user in (0, os.geteuid()) for end in client_ends)
    # The client has gone, or it lies outside this kernel, as the browser does under WSL.
    return not sockets or any(end.is_open for end in sockets if (end.port, end.peer_port) == (server_port, client_port))


class OwnUserOnly:
    """An ASGI middleware that answers other users' requests with 403."""

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or is_own_user(scope["client"][1], scope["server"][1]):
            await self._app(scope, receive, send)
        else:
            refusal = PlainTextResponse("This page is another user's. Start your own with: materialize ui", 403)
            await refusal(scope, receive, send)
