"""Which GPUs each job gets. There are none here, so torch's count of them is set."""

from pathlib import Path

import pytest

from peft_materialize.common.errors import MaterializeError
from peft_materialize.evaluate.attempts.models.served import ServerPlan
from peft_materialize.evaluate.scheduling.executors.local_executor import gpu_share, gpu_slots
from peft_materialize.evaluate.scheduling.executors.machines import with_gpu_share


def gpus_of(slots):
    return [slot.get("CUDA_VISIBLE_DEVICES") for slot in slots]


@pytest.mark.parametrize(
    "jobs, each, expected",
    [(2, 4, ["0,1,2,3", "4,5,6,7"]), (1, 2, ["0,1"]), (3, 0.5, ["0", "0", "1"]), (2, None, ["0", "1"]), (1, 0, [""])],
)
def test_each_job_gets_its_gpus(monkeypatch, jobs, each, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")
    assert gpus_of(gpu_slots(jobs, each)) == expected
    with pytest.raises(MaterializeError, match="needs 12"):
        gpu_slots(3, each=4)


@pytest.mark.parametrize(
    "count, jobs, expected, share", [(8, 8, list("01234567"), 1), (2, 4, list("0101"), 0.5), (0, 2, [None] * 2, 1)]
)
def test_jobs_are_spread_over_the_machines_gpus_if_none_are_listed(monkeypatch, count, jobs, expected, share):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: count)
    slots = gpu_slots(jobs)
    assert (gpus_of(slots), gpu_share(slots)) == (expected, share)


@pytest.mark.parametrize(
    "given, share, added",
    [((), 0.5, ("--gpu-memory-utilization", "0.45")), ((), 1, ()), (("--gpu_memory_utilization=0.3",), 0.5, ())],
)
def test_servers_that_share_a_gpu_share_its_memory(given, share, added):
    assert with_gpu_share(ServerPlan(given, (), Path()), share).vllm_args == (*given, *added)
