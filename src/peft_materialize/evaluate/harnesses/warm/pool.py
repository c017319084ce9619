"""The warm harnesses of one sweep on one machine: one for each evaluation's program and each job's GPUs."""

import json
import os
import select
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import msgspec
import psutil
from msgspec import Struct

from peft_materialize.common.processes import keeper
from peft_materialize.common.processes.process_tree import ProcessTree
from peft_materialize.common.progress import Progress
from peft_materialize.evaluate.harnesses.command_lines import HarnessCall, direct_call

FilesRead = dict[str, tuple[int, int]]  # by path: the size and the time that each had when it was opened
Slot = Mapping[str, str]
_POLL_SECONDS = 0.05
_KILLED = 137


class Report(Struct):
    """What a fork tells when it ends."""

    first_item_at: float | None = None  # in seconds since the epoch
    files_read: FilesRead | None = None


class WarmHarness:
    """One running parent.py. It talks on its standard input, which is a socket."""

    def __init__(self, call: HarnessCall, command: Sequence[str], slot: Slot, directory: Path) -> None:
        self._call = call
        self._lock = threading.Lock()
        self._state: str | None = None  # "ready", or why it cannot be forked
        setup = {
            "harness": call.harness,
            "module": call.module,
            "launcher": call.launcher,
            "arguments": command[call.first_argument :],
            "keeper": keeper.__file__,
            "psutil": psutil.__file__,
        }
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._tree = ProcessTree(
                [call.python, str(Path(__file__).with_name("parent.py")), json.dumps(setup)],
                stdin=theirs,
                stdout=self._output,
                stderr=self._output,
                cwd=directory,
                env={**os.environ, **slot},
                start_new_session=True,
            )

    @property
    def has_died(self) -> bool:
        return self._state == "ready" and self._tree.poll() is not None

    def why_cold(self, progress: Progress) -> str | None:
        """Wait until it has started. Return why it cannot be forked, or None if it can."""
        while self._state is None:
            progress.advance()
            with self._lock:
                if self._state is None and select.select([self._socket], [], [], _POLL_SECONDS)[0]:
                    with self._socket.makefile(errors="replace") as answer:
                        self._state = answer.readline().strip() or "its Python ended while it was starting"
        return None if self._state == "ready" else self._state

    def run(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        log: IO[bytes],
        scratch: Path,
        timeout: float | None,
        progress: Progress,
    ) -> tuple[int, Report]:
        """Run the command in a fork, and return its exit code. No process that it started outlives this call."""
        report = scratch / "report.json"
        request = scratch / "request.json"
        arguments = list(command[self._call.first_argument :])
        request.write_text(
            json.dumps({"arguments": arguments, "environment": dict(environment), "report": str(report)})
        )
        control, theirs = socket.socketpair()
        with control:
            with theirs, request.open("rb") as file, self._lock:
                socket.send_fds(self._socket, [b"\0"], [theirs.fileno(), log.fileno(), file.fileno()])
            code = _wait(control, timeout, progress)
        with suppress(OSError, msgspec.MsgspecError):
            return code, msgspec.json.decode(report.read_bytes(), type=Report)
        return code, Report()

    def close(self) -> None:
        self._socket.close()
        self._tree.end()
        self._output.close()


def _wait(control: socket.socket, timeout: float | None, progress: Progress) -> int:
    """The fork's keeper sends one byte, the exit code, once all its processes are gone."""
    began = time.monotonic()
    try:
        while not select.select([control], [], [], _POLL_SECONDS)[0]:
            progress.advance()
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired("the harness", timeout)
    except BaseException:
        with suppress(OSError):
            control.sendall(bytes([keeper.END]))
            control.recv(1)
        raise
    with suppress(OSError):
        if code := control.recv(1):
            return code[0]
    return _KILLED


class WarmHarnesses:
    """A command that cannot be kept warm gets one note, and is started anew each time."""

    def __init__(self, slots: Sequence[Slot], directory: Path, is_wanted: bool = True) -> None:
        self._slots = slots
        self._directory = directory
        self._is_wanted = is_wanted
        self._started: dict[tuple[object, ...], WarmHarness] = {}
        self._cold: set[tuple[str, ...]] = set()
        self._lock = threading.Lock()

    def _give_up(self, command: Sequence[str], cause: str, progress: Progress) -> None:
        if tuple(command) not in self._cold:
            self._cold.add(tuple(command))
            progress.on_note(f"{Path(command[0]).name} is started anew for each evaluation: {cause}")

    def _harness(self, command: Sequence[str], slot: Slot, progress: Progress) -> WarmHarness | None:
        if not command or not self._is_wanted or tuple(command) in self._cold:
            return None
        key = (tuple(command), *sorted(slot.items()))
        with self._lock:
            if key in self._started and self._started[key].has_died:
                self._started.pop(key).close()
            if key not in self._started:
                call = direct_call(command)
                if not call:
                    self._give_up(
                        command, "only lm-eval and Inspect are kept warm, if they are called directly", progress
                    )
                    return None
                if sys.platform != "linux":
                    self._give_up(command, "a harness is kept warm only on Linux", progress)
                    return None
                try:
                    self._started[key] = WarmHarness(call, command, slot, self._directory)
                except OSError as error:
                    self._give_up(command, f"{call.python}: {error.strerror}", progress)
                    return None
            return self._started[key]

    def start(self, command: Sequence[str], progress: Progress) -> None:
        """Start the command's harness for every job, and do not wait for it."""
        for slot in self._slots:
            self._harness(command, slot, progress)

    def ready(self, command: Sequence[str], slot: Slot, progress: Progress) -> WarmHarness | None:
        """Wait for the command's warm harness. None if it must be started anew."""
        harness = self._harness(command, slot, progress)
        if harness and (cause := harness.why_cold(progress)):
            self._give_up(command, cause, progress)
            return None
        return harness

    def close(self) -> None:
        for harness in self._started.values():
            harness.close()
        self._started.clear()
