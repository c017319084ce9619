"""Swaps inside vLLM's API server: one at a time, checked beside the running requests, and loaded with none."""

import asyncio
import os
import signal
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import msgspec

from peft_materialize.common.errors import EnvironmentFailure, os_errors
from peft_materialize.common.findings import Finding, warnings_in
from peft_materialize.merge.manifest import Manifest, parse_manifest
from peft_materialize.merge.pipeline import execute
from peft_materialize.serve.barrier import Barrier
from peft_materialize.serve.confinement import Confinement
from peft_materialize.serve.merges import (
    MergeSpec,
    Options,
    Silent,
    base_digest,
    open_for_serving,
    options_in_key,
    spec_of,
)
from peft_materialize.serve.protocol import Served
from peft_materialize.serve.refusals import NoUsableModel, RestartNeeded
from peft_materialize.serve.vllm.compatibility import StartedModel
from peft_materialize.serve.vllm.settings import read_settings
from peft_materialize.serve.warm_up import learn_layout, warm_up

from .api_server import ApiServer
from .engine import refuse_unswappable, weights_stay_put
from .running import RunningVllm, reload_workers


class Swapper:
    """Swaps the model of one engine. `served` says what it holds, and `turn` is new after each swap."""

    def __init__(self, engine: Any, barrier: Barrier, started_with: dict[str, Any], server: ApiServer) -> None:
        """`started_with` has the spec and the manifest of the merge that the workers loaded first."""
        self._engine = engine
        self._barrier = barrier
        self.server = server
        self._config = engine.vllm_config
        self._loop = asyncio.get_running_loop()
        self._swap_thread = ThreadPoolExecutor(1, "materialize-swap")  # a single one, so that swaps take turns
        model_config = self._config.model_config
        spec = started_with["spec"]
        _, settings = read_settings(self._config.load_config.model_loader_extra_config, model_config)
        self._base_label = settings.base_label or spec["labels"][0]
        self._name_of = server.namer(settings.names_folder, model_config)
        self._started = StartedModel(model_config)
        self.confinement = Confinement(settings.allow_adapters, spec["options"], server.open_to)
        manifest = parse_manifest(msgspec.json.encode(started_with["manifest"]))
        assert manifest is not None
        self._now_holding(spec, manifest, self._name_of(manifest.key))
        # Several API servers must agree on the first turn, as a client's requests may go to any of them.
        self.turn = self._config.instance_id

    def _now_holding(self, spec: MergeSpec, manifest: Manifest, name: str) -> None:
        self._manifest = manifest
        self.turn = uuid.uuid4().hex
        self._barrier.key = manifest.key
        self.server.serve_as(name)
        self.served = self._describe(spec, name, manifest.findings)

    def _describe(self, spec: MergeSpec, name: str, findings: Sequence[Finding]) -> Served:
        manifest = self._manifest
        is_full_model = "model" in spec["options"]
        return Served(
            key=manifest.key,
            name=name,
            base=self._base_label,
            adapters=[] if is_full_model else spec["labels"][1:],
            model=spec["labels"][-1] if is_full_model else None,
            delta_kept=manifest.delta_kept,
            options=options_in_key(manifest.as_dict()["options"], manifest.contents),
            base_digest=base_digest(manifest.contents),
            quantization=self._config.model_config.quantization,
            findings=list(findings),
            warnings=warnings_in(findings),
        )

    async def warm_up(self) -> None:
        """Prepare for the first swap, if swapping is on. Whatever fails here fails a swap too, which then says why."""

        def prepare() -> None:
            self.confinement.refuse_if_off()
            refuse_unswappable(self._config)
            self._rpc("materialize_warm_up")
            warm_up()
            self._started.warm_up()
            if self.confinement.base:
                learn_layout(self.confinement.base)

        with suppress(Exception):
            await self._loop.run_in_executor(self._swap_thread, prepare)

    async def swap(self, asked: Options) -> tuple[Served, str]:
        """Swap, and return the new `served` and `turn`. Once it has begun, it goes on even if the client hangs up."""
        return await self._loop.run_in_executor(self._swap_thread, self._swap, asked)

    def _swap(self, asked: Options) -> tuple[Served, str]:
        progress = Silent()
        with os_errors():
            options = self.confinement.options_for(asked)
            self._refuse_if_unable()
            with self.confinement.guarding():
                operation = open_for_serving(options, progress)
                operation.make_plan()
            spec = spec_of(operation)
            name = self._name_of(operation.key)

        def reload(manifest: Manifest) -> None:
            self._wait_for(self._reload(spec, manifest, name))

        certainly_held = self._manifest if weights_stay_put(self._config) else None
        execute(operation, RunningVllm(self._started, reload, certainly_held))
        self.served = self._describe(spec, name, progress.findings)
        return self.served, self.turn

    def _refuse_if_unable(self) -> None:
        if self._barrier.broken:
            raise NoUsableModel("an earlier swap failed midway, and this server is stopping", "restart it")
        if not self.server.is_alone or self._config.parallel_config.data_parallel_size > 1:
            raise RestartNeeded("vLLM runs data parallel, or with several API servers, which cannot swap as one")
        refuse_unswappable(self._config)
        if self._wait_for(self._engine.is_sleeping()):  # a swap ends by resuming it, perhaps without its KV cache
            raise RestartNeeded("vLLM is asleep or paused", "wake it up first, or restart it")

    def _wait_for(self, work: Any) -> Any:
        """Run a coroutine in the server's event loop, from the swap's thread."""
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _rpc(self, method: str, *arguments: Any) -> list[Any]:
        return list(self._wait_for(self._engine.collective_rpc(method, args=arguments)))

    async def _reload(self, spec: MergeSpec, manifest: Manifest, name: str) -> None:
        """Load the merge while requests wait. If no usable model is left, stop the server."""
        async with self._barrier.closed():
            try:
                await self._pause()
                await asyncio.to_thread(reload_workers, self._rpc, spec, weights_stay_put(self._config))
                self._now_holding(spec, manifest, name)
                await self._engine.update_weight_version(manifest.key)
            except NoUsableModel:
                self._barrier.broken = True
                os.kill(os.getpid(), signal.SIGTERM)  # so that a supervisor starts it again
                raise
            finally:
                if not self._barrier.broken and not self._engine.errored:
                    await self._engine.resume_generation()

    async def _pause(self) -> None:
        """Pause the engine, which also clears the prefix, image and encoder caches, and a KV connector's."""
        try:
            await self._engine.pause_generation(mode="wait", clear_cache=True)
        except Exception as error:  # vLLM passes on the text alone
            raise EnvironmentFailure(
                f"vLLM could not clear its caches, so the model stays as it was: {error}", "swap again, or restart it"
            ) from error
