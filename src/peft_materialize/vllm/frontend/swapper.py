"""Swaps inside vLLM's API server: one at a time, checked beside the running requests, and loaded with none."""

import asyncio
import os
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from ...errors import EnvironmentFailure, os_errors
from ...execute import execute
from ...manifest import Manifest, parse_manifest
from ...serving.confinement import Confinement
from ...serving.gate import Gate
from ...serving.merges import Options, Order, Warnings, open_for_vllm, order_for
from ...serving.protocol import Served
from ...serving.refusals import NoUsableModel, RestartNeeded
from ..compatibility import StartedModel
from ..settings import read_settings
from ..target import RunningVllm, reload_workers
from .engine import refuse_unswappable, weights_stay_put


class Swapper:
    def __init__(self, engine: Any, gate: Gate, started_with: dict[str, Any], frontends: int) -> None:
        self._engine, self._gate, self._frontends = engine, gate, frontends
        self._config, self._loop = engine.vllm_config, asyncio.get_running_loop()
        self._turns = ThreadPoolExecutor(1, "materialize-swap")
        model_config, order = self._config.model_config, started_with["order"]
        _, settings = read_settings(self._config.load_config.model_loader_extra_config, model_config)
        self._base_label = settings.base_label or order["labels"][0]
        self._started = StartedModel(model_config)
        self.confinement = Confinement(settings.allow_adapters, order["options"])
        manifest = parse_manifest(msgspec.json.encode(started_with["manifest"]))
        assert manifest is not None
        self._hold(order, manifest)

    def _hold(self, order: Order, manifest: Manifest) -> None:
        self.manifest, self.turn, self._gate.key = manifest, uuid.uuid4().hex, manifest.key
        self.served = self._describe(order, manifest, manifest.warnings)

    def _describe(self, order: Order, manifest: Manifest, warnings: list[str]) -> Served:
        inputs = order["labels"][1:]
        adapters, model = ([], inputs[0]) if "model" in order["options"] else (inputs, None)
        return Served(manifest.key, self._base_label, adapters, model, manifest.delta_kept, warnings)

    async def swap(self, asked: Options) -> tuple[Served, str]:
        """What was swapped in, and its turn. Once it has begun, it goes on even if the client hangs up."""
        return await self._loop.run_in_executor(self._turns, self._swap, asked)

    def _swap(self, asked: Options) -> tuple[Served, str]:
        with os_errors():
            options, progress = self.confinement.options_for(asked), Warnings()
            if self._gate.broken:
                raise NoUsableModel("an earlier swap failed midway, and this server is stopping", "restart it")
            if self._frontends > 1 or self._config.parallel_config.data_parallel_size > 1:
                raise RestartNeeded("vLLM runs data parallel, or with several API servers, which cannot swap as one")
            refuse_unswappable(self._config)
            with self.confinement.guarding():
                operation = open_for_vllm(options, progress)
                _ = operation.plan
        order = order_for(operation)

        def reload(manifest: Manifest) -> None:
            self._wait_for(self._reload(order, manifest))

        execute(
            operation, RunningVllm(self._started, reload, self.manifest if weights_stay_put(self._config) else None)
        )
        self.served = self._describe(order, self.manifest, progress.messages)
        return self.served, self.turn

    def _wait_for(self, work: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _rpc(self, method: str, *arguments: Any) -> list[Any]:
        return list(self._wait_for(self._engine.collective_rpc(method, args=arguments)))

    async def _reload(self, order: Order, manifest: Manifest) -> None:
        async with self._gate.closed():
            try:
                await self._pause()
                await asyncio.to_thread(reload_workers, self._rpc, order, weights_stay_put(self._config))
                self._hold(order, manifest)
                await self._engine.update_weight_version(manifest.key)
            except NoUsableModel:
                self._gate.broken = True
                os.kill(os.getpid(), signal.SIGTERM)  # so that a supervisor starts it again
                raise
            finally:
                if not self._gate.broken and not self._engine.errored:
                    await self._engine.resume_generation()

    async def _pause(self) -> None:
        """Clears the prefix, image and encoder caches, and a KV connector's."""
        try:
            await self._engine.pause_generation(mode="wait", clear_cache=True)
        except Exception as error:  # vLLM passes on the text alone
            raise EnvironmentFailure(
                f"vLLM could not clear its caches, so the model stays as it was: {error}", "swap again, or restart it"
            ) from error
