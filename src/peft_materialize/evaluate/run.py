"""`run`: one command on one merge, which is held while the command runs."""

import math
import os
import signal
import time
from collections.abc import Sequence
from typing import IO, Any

from peft_materialize.common.errors import os_errors
from peft_materialize.common.processes.keeper import GRACE_SECONDS, PASSED_ON
from peft_materialize.common.progress import Progress

from .attempts.evaluators.command import start

_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb") as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def run_command(command: Sequence[str], model: str, stdout: IO[Any] | None) -> int:
    """Call it on the main thread, which receives the signals."""
    with os_errors(command[0]):
        tree = start(command, {"model": model}, {}, spare_after_success=True, stdout=stdout)
    last_ctrl_c = -math.inf

    def pass_on(number: int, _: object) -> None:
        nonlocal last_ctrl_c
        # An interactive command takes a Ctrl-C now and then in its stride.
        if number == signal.SIGINT and time.monotonic() - last_ctrl_c < GRACE_SECONDS:
            tree.hurry()
        elif number == signal.SIGTERM:
            tree.ask_to_end()
        # The terminal sends Ctrl-C to the command too, and a second one makes many programs skip their clean-up.
        elif number not in _FROM_KEYBOARD or not _in_foreground():
            tree.send_signal(number)
        last_ctrl_c = time.monotonic() if number == signal.SIGINT else last_ctrl_c

    previous = {number: signal.signal(number, pass_on) for number in PASSED_ON}
    try:
        with tree:
            return tree.wait(Progress())
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
