"""`python launcher.py FOLDER COMMAND...` becomes the command, and leaves a watchdog beside it.

Standard input is a pipe from whoever owns the server. It closes however the owner ends, SIGKILL included. The
watchdog then stops the process group, which holds all of vLLM's processes, and removes the folder.
"""

import os
import shutil
import signal
import sys
import time

GRACE_SECONDS = 20.0


def _watch(server: int, folder: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.closerange(1, 3)  # a reader of the server's output must not wait for the watchdog
    sys.stdin.buffer.read()
    os.killpg(0, signal.SIGTERM)
    deadline = time.monotonic() + GRACE_SECONDS
    while os.getppid() == server and time.monotonic() < deadline:
        time.sleep(0.05)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def main(folder: str, *command: str) -> None:
    server = os.getpid()
    if os.fork() == 0:
        _watch(server, folder)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
