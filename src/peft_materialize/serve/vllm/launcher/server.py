"""Starting `vllm serve` on a merge or on a model's folder, and stopping all its processes again."""

import argparse
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from peft_materialize.common.errors import EnvironmentFailure, MaterializeError, os_errors
from peft_materialize.common.files.owners import start_heartbeat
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
from peft_materialize.serve.vllm.side_folder import files_for_vllm

from .installation import has_direct_reload, plugins_with_ours
from .model_folder import make_model_folder

# The flags of vLLM that are ours to set, each with what the user should use in its place.
_RESERVED_FLAGS = {
    "--model": "--base",
    "--load-format": "the merge flags",
    "--model-loader-extra-config": "the merge flags",
    "--host": "serve's own --host",
    "--port": "serve's own --port",
    "--uds": "serve's own --host and --port",
    "--revision": "--base NAME@REVISION",
}
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Launch:
    """How to run a server, whatever it holds."""

    vllm_args: Sequence[str] = ()
    host: str = "127.0.0.1"
    port: int = 0  # 0 takes any free one
    allow_adapters: Sequence[Place] = ()
    env: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for flag, instead in _RESERVED_FLAGS.items():
            if self.vllm_flag(flag) is not None:
                raise MaterializeError(f"vLLM's {flag} is set by materialize", f"drop it, and use {instead}")
        if self.allow_adapters and not is_loopback(self.host) and not self.api_key:
            raise swapping_needs_a_key(self.host)

    def vllm_flag(self, flag: str) -> list[str] | None:
        """Return the values that the user gave one of vLLM's flags, or None if it is absent."""
        spellings = {flag, "--" + flag[2:].replace("-", "_")}  # vLLM takes underscores too
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument(*spellings, nargs="*", dest="values")
        parsed, _ = parser.parse_known_args(self.vllm_args)
        values: list[str] | None = parsed.values
        return values

    @property
    def api_key(self) -> str | None:
        """The key that the server will ask for."""
        keys = self.vllm_flag("--api-key") or [""]
        return keys[0] or os.environ.get("VLLM_API_KEY") or None

    def dtype_flag(self, plan: Plan, asked: str) -> str | None:
        """Return the --dtype with which vLLM serves the merge's, if it needs one. `asked` is the merge's --dtype."""
        if self._users_dtype:
            return None
        if asked != "auto":
            return asked
        if plan.main_dtype == "float32":
            # Left alone, vLLM halves fp32. The quantized kernels compute in 16 bits anyway.
            return None if plan.as_floats else "float32"
        # vLLM takes a 16-bit dtype from the config by itself, and falls back on the other where it must.
        config = side_object(plan.side_files, CONFIG)
        stated_dtype = config.get("dtype") or config.get("torch_dtype")
        return None if stated_dtype == plan.main_dtype else plan.main_dtype

    @property
    def _users_dtype(self) -> str | None:
        for name in self.vllm_flag("--dtype") or ():
            if name != "auto":
                return _DTYPE_ALIASES.get(name, name)
        return None

    @property
    def facts(self) -> ServingFacts:
        """What the flags tell of the server. vLLM's loader looks again, once it knows what the device made of them."""
        has_own_tokenizer = any(self.vllm_flag(flag) is not None for flag in ("--tokenizer", "--skip-tokenizer-init"))
        return ServingFacts(self._users_dtype, needs_tokenizer=not has_own_tokenizer)


class _VllmProcess:
    """A `vllm serve` process and its children. They end with `stop`, and at the latest with this process."""

    def __init__(self, launch: Launch, default_name: str) -> None:
        self._launch = launch
        self._port = free_port(launch.host, launch.port)
        self._host = _LOOPBACK_OF_WILDCARD.get(launch.host, launch.host)
        self._cleanup = ExitStack()
        scheme = "https" if launch.vllm_flag("--ssl-certfile") else "http"
        address = f"[{self._host}]" if ":" in self._host else self._host
        self.client = Client(f"{scheme}://{address}:{self._port}/v1", launch.api_key)
        self._users_names = launch.vllm_flag("--served-model-name")
        self.name = self._users_names[0] if self._users_names else default_name  # that the model answers to

    def _start(self, folder: Path, flags: Sequence[str], env: Mapping[str, str], output: IO[Any]) -> None:
        command = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", str(folder)]
        command += self._launch.vllm_args
        if not self._users_names:
            command += ["--served-model-name", self.name]
        command += ["--host", self._launch.host, "--port", str(self._port), *flags]
        self._tree = ProcessTree(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env={**os.environ, **env, **self._launch.env},
            start_new_session=True,
        )
        self._cleanup.callback(self._tree.end)

    def wait_until_ready(self, log: str, progress: Progress) -> None:
        """Wait until vLLM listens, which it does once the model is loaded. `log` says where its output is."""
        progress.on_stage("starting vLLM", 0)
        while self._tree.poll() is None:
            progress.advance()
            with suppress(OSError), socket.create_connection((self._host, self._port), timeout=1):
                return
            time.sleep(0.1)
        raise EnvironmentFailure(f"vLLM did not start (exit code {self._tree.poll()})", f"its error is {log}")

    def wait(self, progress: Progress) -> int:
        """Wait until vLLM ends, and return its exit code."""
        return self._tree.wait(progress)

    def stop(self) -> None:
        """End vLLM's processes, and remove their temporary files."""
        self._cleanup.close()


class FolderServer(_VllmProcess):
    """Creating one starts a plain vLLM on a model's folder. It has none of our routes, and cannot swap."""

    def __init__(self, folder: Path, launch: Launch, output: IO[Any]) -> None:
        super().__init__(launch, default_name=str(folder))
        with os_errors():
            self._start(folder, [], {}, output)


class Server(_VllmProcess):
    """Creating one starts vLLM on a merge, with our load format and routes."""

    def __init__(self, operation: Operation, launch: Launch, output: IO[Any]) -> None:
        super().__init__(launch, default_name=operation.recipe.base or operation.labels[0])
        env = {"VLLM_PLUGINS": plugins_with_ours()}
        if launch.allow_adapters and has_direct_reload():
            env["VLLM_RELOAD_MODE"] = os.environ.get("VLLM_RELOAD_MODE", "layerwise")
        try:
            with os_errors():
                scratch = ScratchFolder()
                self._cleanup.callback(scratch.remove)
                folder = make_model_folder(files_for_vllm(operation.plan), fallback=scratch.path / "model")
                self._cleanup.callback(start_heartbeat(lambda: folder))
                self._start(folder, _merge_flags(operation, launch, scratch.path), env, output)
        except BaseException:
            self.stop()
            raise


def _merge_flags(operation: Operation, launch: Launch, names_folder: Path) -> list[str]:
    """Return the flags with which vLLM computes this merge while it loads."""
    settings = {
        "base": None,
        **spec_of(operation)["options"],
        "allow_adapters": list(map(str, launch.allow_adapters)),
        "base_label": operation.labels[0],
        "names_folder": str(names_folder),
    }
    flags = ["--load-format", NAME, "--model-loader-extra-config", json.dumps(settings)]
    dtype = launch.dtype_flag(operation.plan, operation.recipe.dtype)
    if dtype:
        flags += ["--dtype", dtype]
    if operation.recipe.trust_remote_code:
        flags.append("--trust-remote-code")
    return flags


def free_port(host: str, port: int) -> int:
    """Return `port`, or any free one for 0. It must be free now, so that no other program is taken for the server."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise EnvironmentFailure(
            f"cannot listen on {host}:{port}: {cause}", "choose another --host or --port"
        ) from error
