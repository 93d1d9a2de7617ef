import os
import time
import zlib

import pytest
from huggingface_hub import constants

from wtv.engine.model import hashing


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(hashing, "LEAST_RECORDED_BYTES", 0)
    monkeypatch.setattr(hashing, "HASHED_PIECE", 4)
    (tmp_path / "weights").write_bytes(b"abcdef")
    return tmp_path / "weights"


def test_a_file_is_read_once_until_it_changes(weights, monkeypatch):
    monkeypatch.setattr(hashing, "SETTLED_SECONDS", -1)
    sums, before = hashing.file_sums(weights), weights.stat()
    with monkeypatch.context() as unreadable:
        unreadable.setattr(hashing, "_crc", None)
        assert hashing.file_sums(weights) == sums == [zlib.crc32(b"abcd"), zlib.crc32(b"ef")]
    while weights.stat().st_ctime_ns == before.st_ctime_ns:
        time.sleep(0.01)
        weights.write_bytes(b"abcdeX")
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` does
    assert hashing.file_sums(weights) == [sums[0], zlib.crc32(b"eX")]


def test_a_file_that_was_just_written_gets_no_record(weights, tmp_path, monkeypatch):
    monkeypatch.setattr(hashing, "SETTLED_SECONDS", 3600)
    hashing.file_sums(weights)
    assert not (tmp_path / "cache").exists()


def test_a_torn_record_is_ignored(weights, tmp_path, monkeypatch):
    monkeypatch.setattr(hashing, "SETTLED_SECONDS", -1)
    sums = hashing.file_sums(weights)
    (record,) = (tmp_path / "cache" / "wtv" / "sums").iterdir()
    record.write_bytes(record.read_bytes()[:-1])
    assert hashing.file_sums(weights) == sums
