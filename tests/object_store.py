"""An S3 server on loopback."""

import itertools
from functools import cache

import pytest

_BUCKETS = itertools.count()


@cache
def s3_endpoint():
    """One for the whole process, since fsspec keeps its client and that keeps the address."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    return f"http://127.0.0.1:{server.get_host_and_port()[1]}"


@pytest.fixture
def bucket(monkeypatch):
    """The URL of a new, empty bucket."""
    import s3fs

    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint())
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    name = f"bucket-{next(_BUCKETS)}"
    s3fs.S3FileSystem().mkdir(name)
    return f"s3://{name}"
