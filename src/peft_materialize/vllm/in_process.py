"""`swap` for a `vllm.LLM` of this process."""

import dataclasses
import functools
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..checkpoints.location import pinned
from ..errors import EnvironmentFailure, MaterializeError
from ..execute import execute, open_merge
from ..manifest import Manifest
from ..merged_model import MergedModel
from ..operations.adapter_merge import AdapterMerge
from ..operations.operation import Operation
from ..options.declaration import option_name
from ..options.recipe import Adapters, PathLike, make_recipe
from ..progress import Progress, in_parallel
from ..storage.sink import DiscardSink
from ..targets.target import Draft, Target
from .compatibility import refuse_other_model, refuse_other_tokenizer

WORKER_EXTENSION = "peft_materialize.vllm.WorkerExtension"


class WorkerExtension:
    """Pass `worker_extension_cls=WORKER_EXTENSION` to `vllm.LLM`. Tensors cannot be sent, so each worker merges."""

    def materialize_swap(self, options: dict[str, Any]) -> None:
        model = MergedModel(open_merge(make_recipe(options), Progress()))
        # Every tensor is sent, and each in memory of its own: vLLM holds on to the parts of a fused layer, and a
        # layer that is left out keeps the last checkpoint's weights.
        self.reload_weights(weights_iterator=iter(model.items()))  # type: ignore[attr-defined]


class RunningLlm(Target):
    """A `vllm.LLM` of this process."""

    def __init__(self, llm: Any, options: dict[str, Any]) -> None:
        self._llm, self._served, self._options = llm, llm.llm_engine.vllm_config, options
        if not _has_extension(self._served) and not _runs_in_this_process(llm, self._served):
            raise MaterializeError(
                "this vLLM has worker processes, and they lack the extension that swap needs",
                f'start it with LLM(..., worker_extension_cls="{WORKER_EXTENSION}")',
            )
        if llm.llm_engine.has_unfinished_requests():
            raise MaterializeError("vLLM has unfinished requests, which would mix two models", "let them finish first")

    @contextmanager
    def draft(self, operation: Operation) -> Iterator[Draft]:
        """Compute every changed tensor once. An error in the middle of a reload would leave vLLM unusable."""
        assert isinstance(operation, AdapterMerge)
        refuse_other_model(operation, self._served.model_config)
        refuse_other_tokenizer(operation, self._served.model_config)
        tensors = [tensor for tensor in operation.ready_plan().tensors.values() if not tensor.is_copy]
        measures = in_parallel(
            lambda tensor, _: operation.kernel.write(tensor, DiscardSink(), in_pool=True),
            tensors,
            operation.recipe.workers,
            operation.progress,
        )
        by_name = {tensor.name: measure for tensor, measure in zip(tensors, measures, strict=True) if measure}
        yield Draft({}, by_name, functools.partial(self._reload, operation))

    def _reload(self, merge: AdapterMerge, manifest: Manifest) -> Manifest:
        try:
            if _has_extension(self._served):
                self._llm.collective_rpc("materialize_swap", args=(_for_workers(merge, self._options),))
            else:
                self._llm.collective_rpc(
                    "reload_weights", kwargs={"weights_iterator": iter(MergedModel(merge).items())}
                )
        except Exception as error:
            raise EnvironmentFailure(
                f"the swap failed midway, and vLLM holds no usable model: {error}", "swap again, or restart vLLM"
            ) from error
        if self._llm.reset_prefix_cache() is False:
            raise EnvironmentFailure("vLLM kept its prefix cache, which belongs to the old weights", "restart vLLM")
        return manifest


def swap(llm: Any, base: PathLike, adapter: Adapters, **options: Any) -> None:
    """Make `llm`, a `vllm.LLM`, serve `base` with `adapter` merged. Keywords mirror the merge flags.

    A refusal comes before the served model is touched.
    """
    if options.get("dtype") is None:
        options["dtype"] = str(llm.llm_engine.vllm_config.model_config.dtype)
    options = {name: value for name, value in options.items() if value is not None}
    recipe = make_recipe(options | {"base": base, "adapter": adapter})
    if recipe.output or recipe.push_to or recipe.verify or recipe.dry_run:
        raise MaterializeError("swap writes nothing, so output, push_to, verify and dry_run do not apply", "drop them")
    target = RunningLlm(llm, options)
    execute(open_merge(recipe, Progress()), target)


def _has_extension(served: Any) -> bool:
    name = served.parallel_config.worker_extension_cls
    return bool(name) and hasattr(pkgutil.resolve_name(name), "materialize_swap")


def _runs_in_this_process(llm: Any, served: Any) -> bool:
    in_process = type(llm.llm_engine.engine_core).__name__ == "InprocClient"
    return in_process and served.parallel_config.distributed_executor_backend == "uni"


def _for_workers(merge: AdapterMerge, options: dict[str, Any]) -> dict[str, Any]:
    """Plain values, and inputs named so that another process finds the very same ones."""
    given = set(map(option_name, options))
    values = {name: value for name, value in dataclasses.asdict(merge.recipe).items() if name in given}
    adapters = [pinned(adapter.label, adapter.commit) for adapter in merge.inputs.adapters]
    return values | {"base": pinned(merge.inputs.base.label, merge.inputs.base.location.commit), "adapter": adapters}
