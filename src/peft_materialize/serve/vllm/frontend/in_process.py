"""`swap` for a `vllm.LLM` of this process."""

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

from peft_materialize.common.errors import EnvironmentFailure, MaterializeError
from peft_materialize.common.findings import Finding
from peft_materialize.common.options.recipe import Adapters, PathLike
from peft_materialize.common.progress import Progress
from peft_materialize.merge.pipeline import execute
from peft_materialize.serve.merges import MergeSpec, open_for_serving, spec_of
from peft_materialize.serve.vllm import NAME, WORKER_EXTENSION
from peft_materialize.serve.vllm.compatibility import StartedModel
from peft_materialize.serve.vllm.launcher.installation import vllm_package
from peft_materialize.serve.vllm.versions import check_reload_hooks
from peft_materialize.serve.vllm.workers.extension import extend_workers

from .engine import refuse_unswappable
from .running import RunningVllm, reload_workers

_STARTED: "WeakKeyDictionary[Any, StartedModel]" = WeakKeyDictionary()


def swap(
    llm: Any, base: PathLike, adapter: Adapters | None = None, *, to_base: bool = False, **options: Any
) -> list[Finding]:
    """Make `llm`, a `vllm.LLM`, serve `base` with `adapter` merged. Keywords mirror the merge flags.

    In place of an adapter it takes `model=` or `to_base=True`. A refusal comes before the model is touched.
    Returns the findings that passed.
    """
    if bool(adapter or options.get("model")) == to_base:
        cause = "to_base was given with a checkpoint" if to_base else "no adapter was given"
        raise MaterializeError(cause, "pass one of adapter, model and to_base")
    check_reload_hooks(vllm_package())
    config = llm.llm_engine.vllm_config
    if options.get("dtype") is None:
        options["dtype"] = str(config.model_config.dtype)
    _reach_workers(llm, config)
    if llm.llm_engine.has_unfinished_requests():
        raise MaterializeError("vLLM has unfinished requests, which would mix two models", "let them finish first")
    refuse_unswappable(config)
    operation = open_for_serving(options | {"base": base, "adapter": adapter}, Progress())
    started = _STARTED.setdefault(llm, StartedModel(config.model_config, lenient=True))
    return execute(operation, RunningVllm(started, lambda _: _reload(llm, spec_of(operation)))).findings


def _reload(llm: Any, spec: MergeSpec) -> None:
    """Load the merge in every worker, and clear the caches that belong to the old weights."""

    def call_workers(method: str, *arguments: Any) -> list[Any]:
        return list(llm.collective_rpc(method, args=arguments))

    with _paused(llm.llm_engine):
        # Every tensor is sent, as the caller may have changed or discarded the weights since the last swap.
        reload_workers(call_workers, spec, only_changes=False)
    llm.reset_mm_cache()
    llm.llm_engine.reset_encoder_cache()
    if llm.reset_prefix_cache(reset_connector=True) is False:
        raise EnvironmentFailure("vLLM kept its prefix cache, which belongs to the old weights", "restart vLLM")


@contextmanager
def _paused(engine: Any) -> Iterator[None]:
    """Pause the scheduler during the block. From 0.34 on, only then may a reload borrow the KV cache's GPU memory."""
    if engine.is_sleeping():  # which is a pause already, and the caller's to end
        yield
        return
    _call_engine_core(engine, "pause_scheduler", "abort", True)  # it has no request to abort
    try:
        yield
    except BaseException:
        with suppress(Exception):  # the engine may have died, and the first error says why
            _call_engine_core(engine, "resume_scheduler")
        raise
    else:
        _call_engine_core(engine, "resume_scheduler")


def _call_engine_core(engine: Any, method: str, *arguments: Any) -> None:
    """Call a method that `LLM` does not expose, whether the engine's core runs in this process or in its own."""
    client = engine.engine_core
    if _has_core_in_process(engine):
        getattr(client.engine_core, method)(*arguments)
    else:
        client.call_utility(method, *arguments)


def _has_core_in_process(engine: Any) -> bool:
    return type(engine.engine_core).__name__ == "InprocClient"


def _reach_workers(llm: Any, config: Any) -> None:
    """Make sure that the workers have our extension's methods. Only a worker in this process can still get them."""
    extension = config.parallel_config.worker_extension_cls
    if config.load_config.load_format == NAME:
        return
    if extension and hasattr(pkgutil.resolve_name(extension), "materialize_load"):
        return
    if not _has_core_in_process(llm.llm_engine) or config.parallel_config.distributed_executor_backend != "uni":
        raise MaterializeError(
            "this vLLM has worker processes, and they lack the extension that swap needs",
            f'start it with LLM(..., load_format="{NAME}"), or with worker_extension_cls="{WORKER_EXTENSION}"',
        )
    extend_workers()
