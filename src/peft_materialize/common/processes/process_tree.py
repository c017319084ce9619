"""A command and all the processes that it starts, which end together."""

import os
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from peft_materialize.common.progress import Progress

from . import keeper

_RUNNING: "weakref.WeakSet[ProcessTree]" = weakref.WeakSet()


class ProcessTree:
    """No process of the tree outlives the command, the `with` block, or this process, even if it is killed.

    `options` are those of `subprocess.Popen`. With `spare_after_success`, a command that exits 0 may leave some.
    """

    def __init__(self, arguments: Sequence[str], spare_after_success: bool = False, **options: Any) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            own = [keeper.__file__, str(theirs.fileno()), "spare" if spare_after_success else "end"]
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", *own, *arguments], pass_fds=[theirs.fileno()], **options
            )
        _RUNNING.add(self)
        if errno := int.from_bytes(self._socket.recv(1)):
            self.end()
            raise OSError(errno, os.strerror(errno), arguments[0])

    def __enter__(self) -> "ProcessTree":
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def poll(self) -> int | None:
        """The command's exit code as a shell reports it, once the whole tree is gone."""
        code = self._keeper.poll()
        return code if code is None or code >= 0 else 128 - code

    def wait(self, progress: Progress, timeout: float | None = None) -> int:
        """Raises `subprocess.TimeoutExpired` after `timeout` seconds."""
        began = time.monotonic()
        while (code := self.poll()) is None:
            progress.advance()
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(self._keeper.args, timeout)
            with suppress(subprocess.TimeoutExpired):
                self._keeper.wait(0.1)
        return code

    def send_signal(self, number: int) -> None:
        """To the command alone."""
        with suppress(OSError):  # it has ended
            self._socket.sendall(bytes([number]))

    def ask_to_end(self) -> None:
        """SIGTERM to every process, and SIGKILL ten seconds later. It does not wait."""
        self.send_signal(keeper.END)

    def hurry(self) -> None:
        """The same, with one second in place of ten."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def end(self) -> None:
        """Returns when the tree is gone."""
        with self._socket:
            self.ask_to_end()
            self._keeper.wait()


def hurry_all() -> None:
    """For a second Ctrl-C."""
    for tree in list(_RUNNING):
        tree.hurry()
