"""Every error, with its exit code."""

import errno
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


class MaterializeError(Exception):
    """A refusal or failure. `message` says what and where, and `hint` what to do. This class means bad input."""

    exit_code = 2

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


class NotStreamable(MaterializeError):
    """The merge is possible, but only on the transformers engine."""

    def __init__(self, message: str, hint: str | None = "use --engine auto or --engine transformers") -> None:
        super().__init__(message, hint)


class CheckFailed(MaterializeError):
    """A hash, logit or rounding check did not hold."""

    exit_code = 1


class EnvironmentFailure(MaterializeError):
    """The disk, the network or another process got in the way."""

    exit_code = 3


class Cancelled(MaterializeError):
    """The caller asked to stop."""

    exit_code = 130

    def __init__(self, message: str = "cancelled", hint: str | None = None) -> None:
        super().__init__(message, hint)


_BAD_PATH = {
    errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENAMETOOLONG,
    errno.ELOOP, errno.EEXIST,
}  # fmt: skip


@contextmanager
def os_errors(path: object = None) -> Iterator[None]:
    """Turn an OSError into one of ours. `path` is named when the error names no file."""
    try:
        yield
    except OSError as error:
        where = error.filename or path
        message = f"{where}: {error.strerror or error}" if where else str(error)
        if error.errno in _BAD_PATH:
            raise MaterializeError(message, "check the path and its permissions") from error
        if error.errno == errno.ENOEXEC:
            raise MaterializeError(message, "start the script with a #! line, or name its interpreter") from error
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise EnvironmentFailure(message, "free some space, or write elsewhere" if full else "try again") from error
    except RecursionError as error:
        raise MaterializeError("a config of the inputs is nested too deep", "restore it from its source") from error
    except MemoryError as error:
        raise EnvironmentFailure("out of memory", "lower --workers, or use the stream engine") from error


@contextmanager
def library_errors(doing: str, hint: str) -> Iterator[None]:
    """Name the step in which a library rejected the user's files. Libraries raise every type for that."""
    try:
        yield
    except (MaterializeError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise MaterializeError(f"{doing}: {type(error).__name__}: {cause}", hint) from error


def require(module: str, extra: str) -> ModuleType:
    """Import a module that comes with an extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MaterializeError(
            f'{module} is not installed: run pip install ".[{extra}]" in a clone of peft-materialize'
        ) from error
