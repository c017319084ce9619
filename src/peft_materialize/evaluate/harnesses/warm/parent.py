"""A harness that has done its imports, and forks for each attempt.

It runs as a script in the harness's own Python, where this package need not be installed:

    python parent.py SETUP_AS_JSON

Its standard input is a socket. It answers there with one line: "ready", or why it cannot be forked. For each attempt
it then receives three descriptors: a socket for the attempt's keeper, the log, and a file with the request. It forks a
keeper, which forks the harness. That runs the harness's own command line, and ends. So nothing that one attempt reads
or computes can reach the next.
"""

import atexit
import gc
import importlib.util
import io
import json
import os
import runpy
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

# ruff: noqa: PTH100, PTH116, PTH118, PTH120, PTH123


def _load(name: str, path: str) -> Any:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


class Observer:
    """Notes, in a fork, which files the harness reads and when it is ready for its first item."""

    def __init__(self) -> None:
        self._read: dict[str, tuple[int, int]] = {}
        self._written: set[str] = set()
        self._is_paused = False
        self._first_item_at: float | None = None
        self._libraries = tuple(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))

    def note_first_item(self) -> None:
        self._first_item_at = self._first_item_at or time.time()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For reads that no score depends on, such as those that list all tasks."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self._note(arguments[0], is_written=bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))
        elif event == "exec":  # a module's source is not opened if it has been compiled before
            self._note(getattr(arguments[0], "co_filename", None), is_written=False)
        elif event == "os.rename":
            self._note(arguments[1], is_written=True)

    def _note(self, name: Any, is_written: bool) -> None:
        if self._is_paused or not isinstance(name, str | bytes | os.PathLike):
            return
        with suppress(OSError, ValueError):
            path = os.path.abspath(os.fsdecode(name))
            if is_written:
                self._written.add(path)
            elif path not in self._read and not path.startswith(self._libraries) and os.path.isfile(path):  # noqa: PTH113
                status = os.stat(path)
                self._read[path] = status.st_size, status.st_mtime_ns

    def write_report(self, path: str) -> None:
        self._is_paused = True
        read = {name: version for name, version in self._read.items() if name not in self._written}
        with suppress(OSError), open(path, "w") as file:
            json.dump({"first_item_at": self._first_item_at, "files_read": read}, file)


def _why_not_forkable() -> str | None:
    if threading.active_count() > 1:
        return "importing it starts a thread"
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return "importing it starts CUDA"
    return None


def _serve(sweep: socket.socket, keeper: Any) -> dict[str, Any]:
    """Fork for each request. It returns only in the harness's process, with that request."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the keepers need not be waited for
    while True:
        message, descriptors, _, _ = socket.recv_fds(sweep, 1, 3)
        if not message:
            os._exit(0)
        if os.fork() == 0:
            break
        for descriptor in descriptors:
            os.close(descriptor)

    sweep.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    keeper.adopt_orphans()
    control = socket.socket(fileno=descriptors[0])
    pid = os.fork()
    if pid:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the sweep says when to end the tree
        code = keeper.keep(control, pid)
        with suppress(OSError):
            control.sendall(bytes([code]))
        os._exit(0)

    control.close()
    keeper.end_with_keeper()
    os.dup2(descriptors[1], 1)
    os.dup2(descriptors[1], 2)
    os.close(descriptors[1])
    with open(descriptors[2], "rb") as file:
        request: dict[str, Any] = json.load(file)
    return request


def _run_harness(setup: dict[str, Any], request: dict[str, Any]) -> int:
    """Run the harness's command line as its launcher would, and return its exit code."""
    os.environ.update(request["environment"])
    sys.argv = [setup["launcher"] or setup["module"], *request["arguments"]]
    importlib.invalidate_caches()
    if "numpy.random" in sys.modules:  # Python's own generator is seeded anew by the fork
        sys.modules["numpy.random"].seed()
    try:
        if setup["launcher"]:
            runpy.run_path(setup["launcher"], run_name="__main__")
        else:
            runpy.run_module(setup["module"], run_name="__main__", alter_sys=True)
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        sys.stderr.write(f"{stop.code}\n")
        return 1
    except BaseException:
        sys.excepthook(*sys.exc_info())
        return 1
    return 0


class _Ending:
    """Ends a fork after all other exit handlers, without the second that Python takes to unload torch."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._pid: int | None = None
        atexit.register(self._end)  # the first that is registered runs last

    def arm(self, report: str, code: int) -> None:
        self._pid = os.getpid()
        self._report = report
        self._code = code

    def _end(self) -> None:
        if self._pid != os.getpid():
            return
        self._observer.write_report(self._report)
        # Objects from before the fork are frozen, and are not among these.
        left_open = [value for value in gc.get_objects() if issubclass(type(value), io.IOBase)]
        for file in (*reversed(left_open), sys.stdout, sys.stderr):
            with suppress(Exception):
                file.flush()
        for file in reversed(left_open):
            with suppress(Exception):
                file.close()
        os._exit(self._code & 0xFF)


def main(setup: dict[str, Any]) -> None:
    sweep = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    here = os.path.dirname(os.path.abspath(__file__))
    if sys.path[0] == os.path.realpath(here):  # it is what it would be for the harness's own command
        sys.path[0] = os.path.dirname(os.path.realpath(setup["launcher"])) if setup["launcher"] else os.getcwd()  # noqa: PTH109
    sys.argv = [setup["launcher"] or setup["module"], *setup["arguments"]]
    observer = Observer()
    ending = _Ending(observer)
    gc.disable()
    try:
        keeper = _load("_materialize_keeper", setup["keeper"])
        preloads = _load("_materialize_preloads", os.path.join(here, "preloads.py"))
        cause = preloads.PRELOADS[setup["harness"]](setup["arguments"], observer) or _why_not_forkable()
        if not importlib.util.find_spec("psutil"):  # the keeper needs it, and one build serves every Python
            _load("psutil", setup["psutil"])
    except Exception as error:  # a cold start will show it in full, if the harness itself is at fault
        cause = f"it could not be loaded ahead: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
    sweep.sendall(f"{cause or 'ready'}\n".encode(errors="replace"))
    if cause:
        return
    sys.stdout.flush()
    sys.stderr.flush()
    gc.freeze()
    gc.enable()

    request = _serve(sweep, keeper)
    sys.addaudithook(observer.on_event)
    code = _run_harness(setup, request)
    ending.arm(request["report"], code)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
