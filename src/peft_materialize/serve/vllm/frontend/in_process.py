"""`swap` for a `vllm.LLM` of this process."""

import pkgutil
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
from peft_materialize.serve.vllm.versions import too_old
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
    if not hasattr(llm.llm_engine, "reset_encoder_cache"):
        raise too_old("the reset of its encoder cache")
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
    # Every tensor is sent, as the caller may have changed or discarded the weights since the last swap.
    reload_workers(lambda method, *arguments: llm.collective_rpc(method, args=arguments), spec, only_changes=False)
    llm.reset_mm_cache()
    llm.llm_engine.reset_encoder_cache()
    if llm.reset_prefix_cache(reset_connector=True) is False:
        raise EnvironmentFailure("vLLM kept its prefix cache, which belongs to the old weights", "restart vLLM")


def _reach_workers(llm: Any, config: Any) -> None:
    extension = config.parallel_config.worker_extension_cls
    if config.load_config.load_format == NAME:
        return
    if extension and hasattr(pkgutil.resolve_name(extension), "materialize_load"):
        return
    in_process = type(llm.llm_engine.engine_core).__name__ == "InprocClient"
    if not in_process or config.parallel_config.distributed_executor_backend != "uni":
        raise MaterializeError(
            "this vLLM has worker processes, and they lack the extension that swap needs",
            f'start it with LLM(..., load_format="{NAME}"), or with worker_extension_cls="{WORKER_EXTENSION}"',
        )
    extend_workers()
