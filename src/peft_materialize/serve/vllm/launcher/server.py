"""Starting `vllm serve` on a merge, and stopping all its processes again."""

import argparse
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any

from peft_materialize.common.errors import EnvironmentFailure, MaterializeError, os_errors
from peft_materialize.common.locations.side_files import side_object
from peft_materialize.common.options.places import Place, is_loopback
from peft_materialize.common.processes.process_tree import ProcessTree
from peft_materialize.common.progress import Progress
from peft_materialize.merge.compute.plan import Plan
from peft_materialize.merge.inputs.base import CONFIG
from peft_materialize.merge.planning.operation import Operation
from peft_materialize.serve.client import Client
from peft_materialize.serve.confinement import swapping_needs_a_key
from peft_materialize.serve.merges import spec_of
from peft_materialize.serve.scratch import ScratchFolder
from peft_materialize.serve.vllm import NAME
from peft_materialize.serve.vllm.audit import ServingFacts
from peft_materialize.serve.vllm.side_folder import files_for_vllm, write_side_files

from .installation import has_direct_reload, plugins_with_ours

# Flags of vLLM that are ours to set -> what to use in their place.
_OURS = {
    "--model": "--base", "--load-format": "the merge flags", "--model-loader-extra-config": "the merge flags",
    "--host": "serve's own --host", "--port": "serve's own --port", "--uds": "serve's own --host and --port",
    "--revision": "--base NAME@REVISION",
}  # fmt: skip
_DTYPES = {"half": "float16", "float": "float32"}  # vLLM's other spellings


@dataclass(frozen=True)
class Launch:
    """How to run a server, whatever it holds."""

    vllm_args: Sequence[str] = ()
    host: str = "127.0.0.1"
    port: int = 0  # 0: any free one
    allow_adapters: Sequence[Place] = ()
    env: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for flag, instead in _OURS.items():
            if self.vllm_flag(flag) is not None:
                raise MaterializeError(f"vLLM's {flag} is set by materialize", f"drop it, and use {instead}")
        if self.allow_adapters and not is_loopback(self.host) and not self.api_key:
            raise swapping_needs_a_key(self.host)

    def vllm_flag(self, flag: str) -> list[str] | None:
        """Its values. vLLM takes underscores in a flag too."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument(*{flag, "--" + flag[2:].replace("-", "_")}, nargs="*", dest="of")
        values: list[str] | None = parser.parse_known_args(self.vllm_args)[0].of
        return values

    @property
    def api_key(self) -> str | None:
        return next(iter(self.vllm_flag("--api-key") or ()), None) or os.environ.get("VLLM_API_KEY") or None

    def dtype_flag(self, plan: Plan, asked: str) -> str | None:
        """The --dtype that we give vLLM, so that it serves the merge's. `asked` is the merge's own --dtype."""
        if self._users_dtype:
            return None
        if asked != "auto":
            return asked
        config = side_object(plan.side_files, CONFIG)
        if plan.as_floats and plan.main_dtype == "float32":  # the quantized kernels compute in 16 bits
            return None
        # vLLM takes a 16-bit dtype from the config by itself, and falls back on the other where it must.
        is_stated = plan.main_dtype == (config.get("dtype") or config.get("torch_dtype"))
        return None if is_stated and plan.main_dtype != "float32" else plan.main_dtype

    @property
    def _users_dtype(self) -> str | None:
        return next((_DTYPES.get(name, name) for name in self.vllm_flag("--dtype") or () if name != "auto"), None)

    @property
    def facts(self) -> ServingFacts:
        """As far as the flags tell. vLLM's loader looks again, once it knows what the device has made of them."""
        has_own = any(self.vllm_flag(flag) is not None for flag in ("--tokenizer", "--skip-tokenizer-init"))
        return ServingFacts(self._users_dtype, needs_tokenizer=not has_own)


class Server:
    """Creating one starts vLLM. It ends with `stop`, and at the latest with this process."""

    def __init__(self, operation: Operation, launch: Launch, output: IO[Any]) -> None:
        self._port = free_port(launch.host, launch.port)
        scheme = "https" if launch.vllm_flag("--ssl-certfile") else "http"
        self._host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(launch.host, launch.host)
        address = f"[{self._host}]" if ":" in self._host else self._host
        self.client = Client(f"{scheme}://{address}:{self._port}/v1", launch.api_key)
        reload_mode = {"VLLM_RELOAD_MODE": "layerwise"} if has_direct_reload() and launch.allow_adapters else {}
        with os_errors():
            self._scratch = ScratchFolder()
            self._folder = self._scratch.path / "model"
            try:
                write_side_files(files_for_vllm(operation.plan), self._folder)
                self._tree = ProcessTree(
                    self._command(operation, launch),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    env={**reload_mode, **os.environ, "VLLM_PLUGINS": plugins_with_ours(), **launch.env},
                    start_new_session=True,
                )
            except BaseException:
                self._scratch.remove()
                raise

    def _command(self, operation: Operation, launch: Launch) -> list[str]:
        recipe, own_names = operation.recipe, launch.vllm_flag("--served-model-name")
        self.name = own_names[0] if own_names else recipe.base or operation.labels[0]  # it holds for every merge
        dtype = launch.dtype_flag(operation.plan, recipe.dtype)
        settings = {
            "base": None,
            **spec_of(operation)["options"],
            "allow_adapters": list(map(str, launch.allow_adapters)),
            "base_label": operation.labels[0],
            "names_folder": str(self._scratch.path),
        }
        return [
            *(sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", str(self._folder)),
            *launch.vllm_args,
            *([] if own_names else ["--served-model-name", self.name]),
            *(["--dtype", dtype] if dtype else []),
            *(["--trust-remote-code"] if recipe.trust_remote_code else []),
            *("--host", launch.host, "--port", str(self._port), "--load-format", NAME),
            *("--model-loader-extra-config", json.dumps(settings)),
        ]

    def wait_until_ready(self, log: str, progress: Progress) -> None:
        """vLLM takes its port at once, and listens only when the model is loaded. `log` says where its output is."""
        progress.on_stage("starting vLLM", 0)
        while self._tree.poll() is None:
            progress.advance()
            with suppress(OSError), socket.create_connection((self._host, self._port), timeout=1):
                return
            time.sleep(0.1)
        raise EnvironmentFailure(f"vLLM did not start (exit code {self._tree.poll()})", f"its error is {log}")

    def wait(self, progress: Progress) -> int:
        return self._tree.wait(progress)

    def stop(self) -> None:
        try:
            self._tree.end()
        finally:
            self._scratch.remove()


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
