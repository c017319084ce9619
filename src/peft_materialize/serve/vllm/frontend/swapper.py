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
    def __init__(self, engine: Any, barrier: Barrier, started_with: dict[str, Any], server: ApiServer) -> None:
        self._engine, self._barrier, self.server = engine, barrier, server
        self._config, self._loop = engine.vllm_config, asyncio.get_running_loop()
        self._turns = ThreadPoolExecutor(1, "materialize-swap")
        model_config, spec = self._config.model_config, started_with["spec"]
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
        self._manifest, self.turn, self._barrier.key = manifest, uuid.uuid4().hex, manifest.key
        self.server.serve_as(name)
        self.served = self._describe(spec, name, manifest.findings)

    def _describe(self, spec: MergeSpec, name: str, findings: Sequence[Finding]) -> Served:
        manifest, inputs, is_whole = self._manifest, spec["labels"][1:], "model" in spec["options"]
        return Served(
            key=manifest.key,
            name=name,
            base=self._base_label,
            adapters=[] if is_whole else inputs,
            model=spec["labels"][-1] if is_whole else None,
            delta_kept=manifest.delta_kept,
            options=options_in_key(manifest.as_dict()["options"], manifest.contents),
            base_digest=base_digest(manifest.contents),
            quantization=self._config.model_config.quantization,
            findings=list(findings),
            warnings=warnings_in(findings),
        )

    async def warm_up(self) -> None:
        """If swapping is on. Whatever fails here would fail a swap too, which then says why."""

        def here() -> None:
            self.confinement.refuse_if_off()
            refuse_unswappable(self._config)
            self._rpc("materialize_warm_up")
            warm_up()
            self._started.warm_up()
            if base := self.confinement.base:
                learn_layout(base)

        with suppress(Exception):
            await self._loop.run_in_executor(self._turns, here)

    async def swap(self, asked: Options) -> tuple[Served, str]:
        """What was swapped in, and its turn. Once it has begun, it goes on even if the client hangs up."""
        return await self._loop.run_in_executor(self._turns, self._swap, asked)

    def _swap(self, asked: Options) -> tuple[Served, str]:
        with os_errors():
            options, progress = self.confinement.options_for(asked), Silent()
            self._refuse_if_unable()
            with self.confinement.guarding():
                operation = open_for_serving(options, progress)
                _ = operation.plan
            spec, name = spec_of(operation), self._name_of(operation.key)

        def reload(manifest: Manifest) -> None:
            self._wait_for(self._reload(spec, manifest, name))

        execute(
            operation, RunningVllm(self._started, reload, self._manifest if weights_stay_put(self._config) else None)
        )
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
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _rpc(self, method: str, *arguments: Any) -> list[Any]:
        return list(self._wait_for(self._engine.collective_rpc(method, args=arguments)))

    async def _reload(self, spec: MergeSpec, manifest: Manifest, name: str) -> None:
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
        """Clears the prefix, image and encoder caches, and a KV connector's."""
        try:
            await self._engine.pause_generation(mode="wait", clear_cache=True)
        except Exception as error:  # vLLM passes on the text alone
            raise EnvironmentFailure(
                f"vLLM could not clear its caches, so the model stays as it was: {error}", "swap again, or restart it"
            ) from error
