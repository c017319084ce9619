"""Mounted buckets and NFS. None can be mounted here, so `os.rename` declines as their documentation says."""

import errno
import os
from pathlib import Path

import pytest

from peft_materialize import materialize, verify
from peft_materialize.common.files import publish, staging
from peft_materialize.common.files.staging import Staging, stagings_for


def gcsfuse(source):
    return errno.EMFILE if source.is_dir() and any(source.iterdir()) else None


def s3_with_file_renames(source):
    return errno.EPERM if source.is_dir() else None


def s3(source):
    return errno.ENOSYS


@pytest.fixture(params=[gcsfuse, s3_with_file_renames, s3])
def bucket(request, warm, monkeypatch):
    folder = warm.root / "bucket"
    folder.mkdir()

    def declining(real):
        def rename(source, target, **options):
            if Path(source).is_relative_to(folder) and (number := request.param(Path(source))):
                raise OSError(number, os.strerror(number), str(source))
            return real(source, target, **options)

        return rename

    monkeypatch.setattr(os, "rename", declining(os.rename))
    monkeypatch.setattr(os, "replace", declining(os.replace))
    warm.output = folder / "output"
    return folder


def holds_only_the_merge(output):
    whole = {*verify(output).manifest["files"], "merge_manifest.json"}
    return {path.name for path in output.iterdir()} == whole and not list(output.parent.glob(".materialize-*"))


def test_a_bucket_takes_a_merge_a_hit_a_replacement_and_a_removal(bucket, warm):
    assert not warm.merge(scale=0.5, max_shard_size="30kB").cached and holds_only_the_merge(warm.output)
    assert warm.merge(scale=0.5, max_shard_size="30kB").cached
    names = [*warm.merge().manifest["files"], "merge_manifest.json"]
    assert holds_only_the_merge(warm.output) and warm.error() < 0.04
    assert publish.withdraw(warm.output, lambda: names, lambda: False) and not list(bucket.iterdir())


def test_a_crash_while_filling_a_bucket_leaves_no_manifest_and_is_cleared(bucket, warm, monkeypatch):
    def crash(*_):
        raise SystemExit

    move = publish.move_file
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(publish, "move_file", lambda a, b: (crash if b.name == publish.MANIFEST else move)(a, b))
        patch.setattr(publish, "_settle", lambda staged, _: (staged / "arriving.json").exists() and crash())
        warm.merge(max_shard_size="30kB")
    assert list(warm.output.glob("*.safetensors")) and not (warm.output / publish.MANIFEST).exists()
    [crashed] = stagings_for(warm.output)
    monkeypatch.setattr(staging, "is_dead", lambda owner, path: owner == crashed.owner)
    warm.merge()
    assert holds_only_the_merge(warm.output)


def test_on_a_bucket_others_see_that_a_commit_is_under_way(bucket, warm):
    with Staging(warm.output) as own:
        (own.path / "new").mkdir()
        with publish.exclusive(own):
            assert [found.committing for found in stagings_for(warm.output)] == [True]
        assert [found.committing for found in stagings_for(warm.output)] == [False]


@pytest.mark.slow
def test_a_merge_that_is_being_served_from_nfs_is_replaced(warm, monkeypatch):
    """Deleting an open file leaves it as .nfsXXXX, which can be neither deleted nor renamed until it is closed."""
    warm.merge(scale=0.5)
    served, leftover = (warm.output / "model.safetensors").stat().st_ino, ".nfs00000000012a4f3b00000001"
    unlink, rename = os.unlink, os.rename

    def unless_busy(real):
        def call(path, *others, **options):
            if Path(path).name == leftover:
                raise OSError(errno.EBUSY, os.strerror(errno.EBUSY), str(path))
            if real is unlink and not options and Path(path).exists() and Path(path).stat().st_ino == served:
                return rename(path, Path(path).with_name(leftover))
            return real(path, *others, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("unlink", "rename", "replace"):
            patch.setattr(os, name, unless_busy(getattr(os, name)))
        warm.merge()
        assert list(warm.root.glob(f".materialize-*/old/{leftover}")) and verify(warm.output)
        (warm.output / leftover).write_bytes(b"as a replacement in place leaves it")
        assert materialize(warm.base, warm.adapter, warm.output).cached
        assert not warm.merge(scale=0.25).cached and verify(warm.output)
