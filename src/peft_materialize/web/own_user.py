"""Keeping a machine's other users from a page that works with our files and our Hub login. They reach loopback too."""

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
    user: int  # 0 once it is closed, whoever opened it


def _sockets() -> Iterator[_Socket]:
    """Only Linux lists them."""
    for table in filter(Path.exists, _TABLES):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            port, peer_port = (int(address.rpartition(":")[2], 16) for address in fields[1:3])
            yield _Socket(port, peer_port, fields[3] == _ESTABLISHED, int(fields[7]))


def is_own_user(client_port: int, server_port: int) -> bool:
    """root counts as us. An SSH tunnel belongs to whoever logged in."""
    sockets = list(_sockets())
    if clients := [one for one in sockets if (one.port, one.peer_port) == (client_port, server_port)]:
        return all(one.is_open and one.user in (0, os.geteuid()) for one in clients)
    # The client has gone, or it lies outside this kernel, as the browser does under WSL.
    return not sockets or any(one.is_open for one in sockets if (one.port, one.peer_port) == (server_port, client_port))


class OwnUserOnly:
    """An ASGI middleware."""

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        is_allowed = scope["type"] == "lifespan" or is_own_user(scope["client"][1], scope["server"][1])
        refusal = PlainTextResponse("This page is another user's. Start your own with: materialize ui", 403)
        await (self._app if is_allowed else refusal)(scope, receive, send)
