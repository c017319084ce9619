"""Loading the next checkpoint into a running vLLM, with no disk write and no restart."""

from .in_process import WORKER_EXTENSION, WorkerExtension, swap

__all__ = ["WORKER_EXTENSION", "WorkerExtension", "swap"]
