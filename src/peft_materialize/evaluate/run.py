"""`run`: one command on one merge, which is held while the command runs."""

import os
import signal
from collections.abc import Sequence
from typing import IO, Any

from ..errors import os_errors
from .command import exit_code, start

_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_PASSED_ON = (*_FROM_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb") as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def run_command(command: Sequence[str], model: str, stdout: IO[Any] | None) -> int:
    """Call it on the main thread, which receives the signals."""
    with os_errors(command[0]):
        process = start(command, {"model": model}, {}, stdout=stdout)

    def pass_on(number: int, _: object) -> None:
        # The terminal sends Ctrl-C to the command too, and a second one makes many programs skip their clean-up.
        if number not in _FROM_KEYBOARD or not _in_foreground():
            process.send_signal(number)

    previous = {number: signal.signal(number, pass_on) for number in _PASSED_ON}
    try:
        return exit_code(process.wait())
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
