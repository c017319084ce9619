"""A weights file in the Hub's cache has its digest in its blob's name."""

import hashlib
import os
import time

import pytest

from peft_materialize.common.files.hashing import Hashing
from peft_materialize.common.locations.location import LocalFolder

DIGEST = hashlib.sha256(b"weights").hexdigest()


@pytest.fixture
def link(tmp_path):
    """As the client leaves it."""
    (tmp_path / "blobs").mkdir(), (tmp_path / "snapshots" / "commit").mkdir(parents=True)
    (tmp_path / "blobs" / DIGEST).write_bytes(b"weights")
    (path := tmp_path / "snapshots" / "commit" / "model.safetensors").symlink_to(f"../../blobs/{DIGEST}")
    return path


def known_digest(link, rehash=False):
    Hashing([file := LocalFolder(link.parent).open(link.name)], rehash)
    return file.sha256


def test_a_download_needs_no_hashing(link):
    assert known_digest(link) == DIGEST


def test_rehash_does_not_trust_the_name(link):
    assert known_digest(link, rehash=True) is None


def test_a_blob_that_was_edited_is_hashed_though_its_times_were_restored(link):
    before = link.stat()
    time.sleep(0.03)  # a tick of the file system's clock
    link.write_bytes(b"patched")
    os.utime(link, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert known_digest(link) is None


def test_a_link_that_was_made_later_proves_nothing(link):
    os.utime(link, (time.time() + 60,) * 2, follow_symlinks=False)
    assert known_digest(link) is None
