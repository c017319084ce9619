"""However a command ends, the worker that would hold the GPU ends with it."""

import signal
import subprocess
import sys

import psutil
import pytest
from support.cases import PROGRAM
from support.runs import is_gone, until

# The worker leaves the command's session, and its parent exits. Arguments: a file for its pid, and how to go on.
COMMAND = """
import os, pathlib, signal, sys, time
note, then = pathlib.Path(sys.argv[1]), sys.argv[2]
if then == "deaf":
    signal.signal(signal.SIGTERM, lambda *_: note.with_suffix(".asked").touch())
if not os.fork():
    os.setsid()
    if pid := os.fork():
        note.with_suffix(".tmp").write_text(str(pid))
        note.with_suffix(".tmp").rename(note)
    else:
        time.sleep(300)
    os._exit(0)
os.wait()
sys.exit(int(then)) if then.isdigit() else time.sleep(300)
"""


@pytest.fixture
def launch(run):
    """launch(command, then) gives our process, and the worker's pid."""
    note, started = run.save(1).case.root / "worker", []

    def start(name, then):
        run.command = [sys.executable, "-c", COMMAND, note, then]
        arguments = run.arguments() if name == "sweep" else ["run", *run.case.flags, "--", *run.command]
        process = subprocess.Popen([*PROGRAM, *arguments], start_new_session=True)
        until(note.exists)
        started.append((process, int(note.read_text())))
        return started[-1]

    yield start
    for process, worker in started:
        process.kill()
        if not is_gone(worker):
            psutil.Process(worker).kill()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, then, number, code",
    [("run", "wait", signal.SIGTERM, 143), ("run", "wait", signal.SIGKILL, -9), ("run", "3", None, 3),
     ("sweep", "deaf", signal.SIGKILL, -9), ("sweep", "3", None, 1), ("sweep", "0", None, 0)],
)  # fmt: skip
def test_no_worker_is_left(launch, name, then, number, code):
    process, worker = launch(name, then)
    if number:
        process.send_signal(number)
    assert process.wait(120) == code
    assert until(lambda: is_gone(worker)) if number == signal.SIGKILL else is_gone(worker)


@pytest.mark.slow
def test_a_second_ctrl_c_kills_a_command_that_will_not_stop(launch, run):
    process, worker = launch("sweep", "deaf")
    process.send_signal(signal.SIGINT)
    until((run.case.root / "worker.asked").exists)
    process.send_signal(signal.SIGINT)
    assert process.wait(120) == 130 and is_gone(worker)


@pytest.mark.slow
def test_run_lets_a_successful_command_leave_a_server(launch):
    process, worker = launch("run", "0")
    assert process.wait(120) == 0 and not is_gone(worker)
