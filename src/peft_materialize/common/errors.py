"""The errors that we raise, each with its exit code, and helpers that turn other libraries' errors into ours."""

import errno
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


class MaterializeError(Exception):
    """A refusal or a failure. `message` says what went wrong and where, and `hint` says what to do about it.

    This class itself stands for bad input. Its subclasses cover the other exit codes.
    """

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
    """A check of the result failed, such as one of its hashes, its logits or its rounding."""

    exit_code = 1


class EnvironmentFailure(MaterializeError):
    """The disk, the network or another process got in the way."""

    exit_code = 3


class OutcomeUnknown(EnvironmentFailure):
    """A request that publishes the result was sent and not answered, so the result may still appear."""


class Cancelled(MaterializeError):
    """The caller asked to stop."""

    exit_code = 130

    def __init__(self, message: str = "cancelled", hint: str | None = None) -> None:
        super().__init__(message, hint)


_BAD_PATH_ERRNOS = {
    errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENAMETOOLONG,
    errno.ELOOP, errno.EEXIST,
}  # fmt: skip
_DISK_FULL_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


@contextmanager
def os_errors(path: object = None) -> Iterator[None]:
    """Turn an OSError, a MemoryError or a RecursionError in the block into one of our errors, with a hint.

    The message names `path` if the OSError itself names no file.
    """
    try:
        yield
    except OSError as error:
        where = error.filename or path
        message = f"{where}: {error.strerror or error}" if where else str(error)
        if error.errno in _BAD_PATH_ERRNOS:
            raise MaterializeError(message, "check the path and its permissions") from error
        if error.errno == errno.ENOEXEC:
            raise MaterializeError(message, "start the script with a #! line, or name its interpreter") from error
        if error.errno in _DISK_FULL_ERRNOS:
            raise EnvironmentFailure(message, "free some space, or write elsewhere") from error
        raise EnvironmentFailure(message, "try again") from error
    except RecursionError as error:
        raise MaterializeError("a config of the inputs is nested too deep", "restore it from its source") from error
    except MemoryError as error:
        raise EnvironmentFailure("out of memory", "lower --workers, or use the stream engine") from error


@contextmanager
def library_errors(doing: str, hint: str) -> Iterator[None]:
    """Report any exception in the block as bad input, in a message that starts with `doing`.

    Use it around a library that reads the user's files. Libraries raise exceptions of every type for a bad file.
    """
    try:
        yield
    except (MaterializeError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise MaterializeError(f"{doing}: {type(error).__name__}: {cause}", hint) from error


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency. If it is missing, the error names the pip extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MaterializeError(
            f'{module} is not installed: run pip install ".[{extra}]" in a clone of peft-materialize'
        ) from error
