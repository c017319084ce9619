"""The parent of a user's command. It ends all that the command started, even after its own parent was killed.

It runs as a script, and imports nothing of the package, so that it starts at once:

    keeper.py SOCKET end|spare COMMAND...

It answers on the socket with one byte: 0, or the errno with which the command could not be started. Each byte that
it then receives is a signal to pass on, or END. The socket closes when the parent is gone or will wait no longer.
With `spare`, a command that succeeds without being told to stop may leave processes running.

A warm harness loads this file into its own Python, and calls `keep` in a fork of itself.
"""

import ctypes
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

END = 0
GRACE_SECONDS = 10.0
_HURRIED_SECONDS = 1.0
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
PASSED_ON = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def end_with_keeper() -> None:
    """Call it in the command's own process, before it starts."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def adopt_orphans() -> None:
    """From now on, a process whose parent exits becomes our child, and so stays in sight."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


class _Keeper:
    def __init__(self, parent: socket.socket, pid: int) -> None:
        self._parent = parent
        self._parent_is_gone = False
        self._pid = pid  # of the command
        self.exit_code: int | None = None
        self.told_to_stop = False

    def _reap(self) -> bool:
        """Collect the children that have exited, adopted ones too. False once there are none left."""
        try:
            while (exited := os.waitpid(-1, os.WNOHANG))[0]:
                if exited[0] == self._pid:
                    code = os.waitstatus_to_exitcode(exited[1])
                    self.exit_code = code if code >= 0 else 128 - code  # as a shell reports it
        except ChildProcessError:
            return False
        return True

    def _listen(self) -> bool:
        """Wait a moment for the parent, and pass its signals on. True if it wants the tree ended."""
        if select.select([] if self._parent_is_gone else [self._parent], [], [], 0.02)[0]:
            message = b""
            with suppress(ConnectionError):
                message = self._parent.recv(1)
            self._parent_is_gone = not message
            if not message or message[0] == END:
                self.told_to_stop = True
                return True
            self.told_to_stop |= message[0] == signal.SIGINT
            if self.exit_code is None:
                os.kill(self._pid, message[0])
        return False

    def wait(self) -> None:
        while self._reap() and self.exit_code is None and not self._listen():
            pass

    def end_tree(self) -> None:
        """SIGTERM to each process, and SIGKILL to those that outlast the grace period."""
        if not self._reap():
            return
        import psutil

        known: set[Any] = set()  # only Linux hands us the orphans, so each process is remembered once seen
        deadline = time.monotonic() + GRACE_SECONDS
        while self._reap() or any(process.is_running() for process in known):
            found = set(psutil.Process().children(recursive=True))
            overdue = time.monotonic() - deadline
            # Processes that appear later may be the command's own clean-up, and get until the deadline.
            for process in found | known if overdue > 0 else () if known else found:
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL if overdue > 0 else signal.SIGTERM)
            known |= found
            if overdue > GRACE_SECONDS:  # another user's, or stuck in a driver
                return
            self._listen()
            if self._parent_is_gone:
                deadline = min(deadline, time.monotonic() + _HURRIED_SECONDS)


def keep(parent: socket.socket, pid: int, spares: bool = False, received: Collection[int] = ()) -> int:
    """Wait for the command, end what is left of its tree, and return its exit code.

    `received` are the signals that this process has got, which may grow meanwhile.
    """
    keeper = _Keeper(parent, pid)
    keeper.wait()
    told_to_stop = keeper.told_to_stop or signal.SIGINT in received or signal.SIGTERM in received
    if keeper.exit_code != 0 or told_to_stop or not spares:
        keeper.end_tree()
    return 128 + signal.SIGKILL if keeper.exit_code is None else keeper.exit_code


def main(descriptor: str, leftovers: str, *command: str) -> int:
    parent = socket.socket(fileno=int(descriptor))
    received: set[int] = set()
    for number in PASSED_ON:  # sent to a whole group, they reach the command anyway
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: received.add(number))
    adopt_orphans()
    try:
        process = subprocess.Popen(command, preexec_fn=end_with_keeper)
    except OSError as error:
        parent.sendall(bytes([error.errno or 1]))
        return 127
    with suppress(ConnectionError):
        parent.sendall(b"\0")
    process.returncode = keep(parent, process.pid, leftovers == "spare", received)
    return process.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
