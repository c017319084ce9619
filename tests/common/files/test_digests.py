"""Reading and hashing inputs on a cluster. No network file system can be mounted here, so the mount table is staged."""

import os
import resource
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from peft_materialize import materialize
from peft_materialize.common.errors import EnvironmentFailure
from peft_materialize.common.files import digests, mounts
from peft_materialize.common.files.digests import LocalFile
from peft_materialize.merge.checks import hashes


@pytest.fixture
def path(tmp_path):
    (tmp_path / "weights").write_bytes(b"weights")
    return tmp_path / "weights"


@pytest.fixture
def log_in(tmp_path, monkeypatch):
    """log_in(node, type) makes this process run on that node, with the test's folder on such a file system."""
    device = tmp_path.stat().st_dev

    def log_in(node, file_system_type):
        table = tmp_path / "mountinfo"
        numbers = f"{os.major(device)}:{os.minor(device)}"
        table.write_text(f"36 25 {numbers} / /data rw shared:1 - {file_system_type} server:/export rw\n")
        monkeypatch.setattr(mounts, "MOUNT_TABLE", table)
        monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(nodename=node, machine="x86_64"))
        mounts.shared_device_id.cache_clear()

    yield log_in
    mounts.shared_device_id.cache_clear()


@pytest.mark.parametrize("file_system_type, is_shared", [("nfs4", True), ("lustre", True), ("fuse.gcsfuse", False)])
def test_a_second_node_hashes_nothing_on_a_shared_file_system(warm, log_in, monkeypatch, file_system_type, is_shared):
    for module in (digests, hashes):
        monkeypatch.setattr(module, "REMEMBER_FROM", 10_000)
    monkeypatch.setattr(digests, "_SETTLE_NS", 0)
    log_in("node-1", file_system_type)
    materialize(warm.base, warm.adapter, scale=0.5)

    hashed = []
    real_hash = LocalFile.hash
    monkeypatch.setattr(LocalFile, "hash", lambda file, *more: hashed.append(file.path.name) or real_hash(file, *more))
    log_in("node-2", file_system_type)
    assert materialize(warm.base, warm.adapter, scale=0.5).cached
    assert hashed.count("model.safetensors") == (0 if is_shared else 2)  # the base's and the output's


def test_nodes_agree_on_a_shared_file_system_whatever_device_number_each_gave_it(tmp_path, log_in):
    log_in("node-1", "nfs4")
    mounts.MOUNT_TABLE.write_text(
        "1 0 0:51 / /data rw - nfs4 server:/export rw\n"
        "2 0 0:77 / /mnt rw - nfs4 server:/export rw\n"
        "3 0 0:78 / /other rw - nfs4 other:/export rw\n"
    )
    first, second, other = (mounts.shared_device_id(os.makedev(0, minor)) for minor in (51, 77, 78))
    assert first == second != other


def test_many_reads_open_a_file_once_and_it_is_closed_with_its_object(path, monkeypatch):
    file = LocalFile(path)
    opened = []
    real_open = os.open
    monkeypatch.setattr(os, "open", lambda name, *more: opened.append(name) or real_open(name, *more))
    assert {file.read(1, 3) for _ in range(100)} == {b"eig"}
    assert opened == [path]
    del file
    assert str(path) not in [held.path for held in psutil.Process().open_files()]


def test_more_files_than_descriptors_can_be_read(path):
    program = f"""
import pathlib, resource
from peft_materialize.common.files.digests import LocalFile
resource.setrlimit({resource.RLIMIT_NOFILE}, (64, 64))
files = [LocalFile(pathlib.Path({str(path)!r})) for _ in range(200)]
assert all(file.read(0, 7) == b"weights" for file in files)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def overwrite_keeping_the_times(path):
    before = path.stat()
    path.write_bytes(b"patched")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path):
    path.with_name("new").write_bytes(b"patched")
    path.with_name("new").replace(path)


@pytest.mark.parametrize("is_hashed", [True, False])
@pytest.mark.parametrize("change", [overwrite_keeping_the_times, replace])
def test_a_read_fails_once_the_file_has_changed(path, change, is_hashed):
    file = LocalFile(path)
    file.hash() if is_hashed else file.read(0, 1)
    time.sleep(0.02)  # a tick of the file system's clock
    change(path)
    with pytest.raises(EnvironmentFailure, match="changed while it was being read"):
        file.read(0, 7)


@pytest.mark.parametrize("mode", [0o644, 0o444], ids=["the same mode", "another"])
def test_a_chmod_is_no_change(path, mode):
    path.chmod(0o644)
    file = LocalFile(path)
    file.hash()
    time.sleep(0.02)
    path.chmod(mode)
    assert file.read(0, 7) == b"weights"
