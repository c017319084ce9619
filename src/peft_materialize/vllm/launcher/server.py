"""Starting `vllm serve` on a merge, and stopping all its processes again."""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from ...checkpoints.base import CONFIG
from ...errors import EnvironmentFailure, MaterializeError, os_errors
from ...operations.operation import Operation
from ...processes.process_tree import ProcessTree
from ...serving.client import Client
from ...serving.merges import order_for
from ..plugin import NAME
from ..side_folder import config_for_vllm, write_side_files
from .installation import plugins_with_ours

# Flags of vLLM that are ours to set -> what to use in their place.
_OURS = {
    "--model": "--base", "--load-format": "the merge flags", "--model-loader-extra-config": "the merge flags",
    "--host": "serve's own --host", "--port": "serve's own --port", "--uds": "serve's own --host and --port",
    "--revision": "--base NAME@REVISION",
}  # fmt: skip


@dataclass(frozen=True)
class Launch:
    """How to run a server, whatever it holds."""

    vllm_args: Sequence[str] = ()
    host: str = "127.0.0.1"
    port: int = 0  # 0: any free one
    allow_adapters: Sequence[Path] = ()
    env: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for flag, instead in _OURS.items():
            if self.vllm_flag(flag) is not None:
                raise MaterializeError(f"vLLM's {flag} is set by materialize", f"drop it, and use {instead}")

    def vllm_flag(self, flag: str) -> list[str] | None:
        """Its values. vLLM takes underscores in a flag too."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument(*{flag, "--" + flag[2:].replace("-", "_")}, nargs="*", dest="of")
        values: list[str] | None = parser.parse_known_args(self.vllm_args)[0].of
        return values

    @property
    def api_key(self) -> str | None:
        return next(iter(self.vllm_flag("--api-key") or ()), None) or os.environ.get("VLLM_API_KEY") or None


class Server:
    """Creating one starts vLLM. It ends with `stop`, and at the latest with this process."""

    def __init__(self, operation: Operation, launch: Launch, output: IO[Any]) -> None:
        self._port, self._progress = free_port(launch.host, launch.port), operation.progress
        scheme = "https" if launch.vllm_flag("--ssl-certfile") else "http"
        self._host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(launch.host, launch.host)
        address = f"[{self._host}]" if ":" in self._host else self._host
        self.client = Client(f"{scheme}://{address}:{self._port}/v1", launch.api_key)
        with os_errors():
            self._folder = Path(tempfile.mkdtemp(prefix="materialize-serve-"))
            try:
                write_side_files({**operation.plan.side_files, CONFIG: config_for_vllm(operation.plan)}, self._folder)
                self._tree = ProcessTree(
                    self._command(operation, launch),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    env={**os.environ, "VLLM_PLUGINS": plugins_with_ours(), **launch.env},
                    start_new_session=True,
                )
            except BaseException:
                shutil.rmtree(self._folder, ignore_errors=True)
                raise

    def _command(self, operation: Operation, launch: Launch) -> list[str]:
        order, recipe = order_for(operation), operation.recipe
        settings = {"base": None} | order["options"] | {"allow_adapters": list(map(str, launch.allow_adapters))}
        # A client such as lm-eval loads the tokenizer that the model's name points at, so the folder is a name too.
        self.names = launch.vllm_flag("--served-model-name") or [recipe.base or operation.labels[0], str(self._folder)]
        return [
            *(sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", str(self._folder)),
            *launch.vllm_args,
            *([] if launch.vllm_flag("--served-model-name") else ["--served-model-name", *self.names]),
            *([] if launch.vllm_flag("--dtype") or recipe.dtype == "auto" else ["--dtype", recipe.dtype]),
            *(["--trust-remote-code"] if recipe.trust_remote_code else []),
            *("--host", launch.host, "--port", str(self._port), "--load-format", NAME),
            *("--model-loader-extra-config", json.dumps(settings | {"base_label": operation.labels[0]})),
        ]

    @property
    def is_running(self) -> bool:
        return self._tree.poll() is None

    def wait_until_ready(self, log: str) -> None:
        """vLLM takes its port at once, and listens only when the model is loaded. `log` says where its output is."""
        self._progress.on_stage("starting vLLM", 0)
        while self.is_running:
            self._progress.advance()
            with suppress(OSError), socket.create_connection((self._host, self._port), timeout=1):
                return
            time.sleep(0.1)
        raise EnvironmentFailure(f"vLLM did not start (exit code {self._tree.poll()})", f"its error is {log}")

    def wait(self) -> int:
        return self._tree.wait(self._progress)

    def stop(self) -> None:
        try:
            self._tree.end()
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)


def free_port(host: str, port: int) -> int:
    """Found out now, so that another program's answers are never taken for the server's."""
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise EnvironmentFailure(
            f"cannot listen on {host}:{port}: {cause}", "choose another --host or --port"
        ) from error
