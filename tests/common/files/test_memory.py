"""Memory limits, on the files that the kernel shows a Slurm job and a container."""

import psutil
import pytest

from peft_materialize import MaterializeError
from peft_materialize.common.files import memory, mounts

SLURM_V2 = (
    "0::/job_7/step_0",
    "/ {} rw - cgroup2 cgroup2 rw",
    {
        "job_7/step_0/memory.max": "max",
        "job_7/memory.max": "9000",
        "job_7/memory.current": "8000",
        "job_7/memory.stat": "anon 3000\nactive_file 1000\ninactive_file 4000",
    },
)
DOCKER_V1 = (
    "4:memory:/docker/abc\n3:cpu,cpuacct:/",
    "/docker/abc {} rw - cgroup cgroup rw,memory",
    {
        "memory.limit_in_bytes": "9000",
        "memory.usage_in_bytes": "8000",
        "memory.stat": "inactive_file 7\ntotal_active_file 1000\ntotal_inactive_file 4000",
    },
)


@pytest.fixture
def enter_cgroup(tmp_path, monkeypatch):
    def enter(own, mount, files):
        for name, content in files.items():
            (tmp_path / "cgroups" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "cgroups" / name).write_text(content + "\n")
        (tmp_path / "own").write_text(own + "\n")
        (tmp_path / "mountinfo").write_text("30 25 0:26 " + mount.format(tmp_path / "cgroups") + "\n")
        monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
        monkeypatch.setattr(mounts, "MOUNT_TABLE", tmp_path / "mountinfo")

    return enter


@pytest.mark.parametrize("cgroup", [SLURM_V2, DOCKER_V1], ids=["slurm", "docker"])
def test_a_cgroups_limit_counts_and_its_page_cache_is_free(enter_cgroup, cgroup):
    enter_cgroup(*cgroup)
    assert (memory.total_memory(), memory.available_memory()) == (9000, 6000)


def test_without_a_limit_it_is_the_machines_memory(enter_cgroup):
    enter_cgroup(*SLURM_V2[:2], {"job_7/memory.max": "max"})
    assert memory.total_memory() == psutil.virtual_memory().total


@pytest.mark.parametrize("options", [dict(verify=True), dict(engine="transformers")])
def test_a_job_that_would_be_killed_is_refused(trained, enter_cgroup, options):
    enter_cgroup(*SLURM_V2)
    with pytest.raises(MaterializeError, match="in fp32"):
        trained.merge(**options)
