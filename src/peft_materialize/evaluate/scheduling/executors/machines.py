"""Setting up a machine for a sweep's jobs. This machine and each of Ray's actors are set up alike."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from peft_materialize.evaluate.attempts.machine import Machine
from peft_materialize.evaluate.attempts.models.provider import CacheProvider, Provider
from peft_materialize.evaluate.attempts.models.served import ServerPlan, ServerProvider, UrlProvider
from peft_materialize.evaluate.harnesses.warm.pool import WarmHarnesses
from peft_materialize.evaluate.inputs.snapshots import SnapshotStore
from peft_materialize.evaluate.results.attempts import History
from peft_materialize.serve.vllm.launcher.server import Launch

_MEMORY_FLAG = "--gpu-memory-utilization"
_VLLM_MEMORY_SHARE = 0.9  # about what vLLM takes of a GPU by default


@dataclass(frozen=True)
class MachinePlan:
    """All that a machine must know of a sweep. It is sent to Ray's actors."""

    sweep: str  # its id
    results: Path
    directory: Path  # where commands run
    servers: ServerPlan | None  # with --serve
    url: str | None
    keeps_warm: bool


def with_gpu_share(servers: ServerPlan, share: float) -> ServerPlan:
    """Limit the memory of servers that share a GPU, unless the user has."""
    launch = Launch(servers.vllm_args)
    if not 0 < share < 1 or launch.vllm_flag(_MEMORY_FLAG) is not None:
        return servers
    return dataclasses.replace(
        servers, vllm_args=(*servers.vllm_args, _MEMORY_FLAG, f"{_VLLM_MEMORY_SHARE * share:.3g}")
    )


def open_machine(plan: MachinePlan, slots: Sequence[Mapping[str, str]], gpu_share: float, number: int = 1) -> Machine:
    """`slots` has each job's environment, and `gpu_share` is the part of a GPU that a job gets. Nothing is started."""
    provider: Provider = CacheProvider()
    if plan.servers:
        provider = ServerProvider(with_gpu_share(plan.servers, gpu_share), number)
    elif plan.url:
        provider = UrlProvider(plan.url)
    harnesses = WarmHarnesses(slots, plan.directory, plan.keeps_warm)
    return Machine(plan.sweep, History(plan.results), SnapshotStore(plan.results), provider, harnesses)
