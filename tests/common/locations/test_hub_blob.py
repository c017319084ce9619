"""A weights file in the Hub's cache has its digest in its blob's name."""

import hashlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from peft_materialize.common.files.hashing import Hashing
from peft_materialize.common.locations.location import LocalFolder

DIGEST = hashlib.sha256(b"weights").hexdigest()


def list_commit(repo, **hashes):
    (repo / "trees").mkdir(exist_ok=True)
    files = {"model.safetensors": dict(size=7, blob_id="0" * 40, **hashes)}
    (repo / "trees" / "commit.json").write_text(json.dumps({"format_version": 1, "files": files}))


@pytest.fixture
def link(tmp_path):
    """As the client leaves it."""
    (tmp_path / "blobs").mkdir(), (tmp_path / "snapshots" / "commit").mkdir(parents=True)
    list_commit(tmp_path, lfs_sha256=DIGEST, lfs_size=7)
    (tmp_path / "blobs" / DIGEST).write_bytes(b"weights")
    (path := tmp_path / "snapshots" / "commit" / "model.safetensors").symlink_to(f"../../blobs/{DIGEST}")
    return path


def known_digest(link, rehash=False):
    Hashing([file := LocalFolder(link.parent).open(link.name)], rehash)
    return file.sha256


def test_a_download_needs_no_hashing(link):
    assert known_digest(link) == DIGEST


def test_the_name_of_a_xet_v2_blob_is_not_taken_for_a_sha256(link, tmp_path):
    list_commit(tmp_path, xet_hash=DIGEST)
    assert known_digest(link) is None


def test_a_blob_without_a_listing_is_hashed(link, tmp_path):
    (tmp_path / "trees" / "commit.json").unlink()
    assert known_digest(link) is None


@pytest.mark.slow
def test_what_the_real_client_downloads_needs_no_hashing(hub):
    program = "import huggingface_hub; print(huggingface_hub.snapshot_download('org/base'))"
    snapshot = subprocess.check_output([sys.executable, "-c", program], env=os.environ | hub.env, text=True).strip()
    link = Path(snapshot, "model.safetensors")
    assert known_digest(link) == hashlib.sha256(link.read_bytes()).hexdigest()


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
