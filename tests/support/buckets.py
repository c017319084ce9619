"""The fixtures for tests of buckets. A test's module imports them."""

import importlib.util
import itertools

import pytest

from support.cases import need
from support.s3_server import S3

_NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def s3_server():
    need(importlib.util.find_spec("s3fs") and importlib.util.find_spec("moto"), "s3fs or moto")
    import s3fs

    server = S3()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.env.items():
            patch.setenv(name, value)
        yield server
    s3fs.S3FileSystem.clear_instance_cache()  # it has this server's port
    server.close()


@pytest.fixture
def s3(s3_server):
    """The server, with an empty bucket at `s3.url`."""
    s3_server.fault, s3_server.url = lambda request: None, s3_server.create(f"bucket-{next(_NUMBERS)}")
    s3_server.log.clear()
    return s3_server
