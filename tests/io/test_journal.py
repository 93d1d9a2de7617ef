"""A journal never cuts what another run has written, and says where the disk is full."""

import errno
import fcntl
import os
from pathlib import Path

import pytest

from wtv import WtvError
from wtv.io.files import replacing
from wtv.io.journal import Journal
from wtv.io.lock import Lock


@pytest.fixture
def journal(tmp_path):
    made = Journal(tmp_path / "rows.jsonl")
    made.extend([{"row": 0}])
    return made


def replace_it(journal):
    with replacing(journal.path, overwrite=True) as draft:
        draft.write_text("")


WRITES = [lambda own: own.extend([{"row": 1}]), lambda own: own.rewrite([]), replace_it]


@pytest.mark.parametrize("write", WRITES)
def test_no_write_follows_the_loss_of_a_lock(journal, write):
    with Lock(journal.path) as lock:
        lock.path.write_text("another-node newer 0")
        with pytest.raises(WtvError, match="taken over"):
            write(journal)
    assert journal.path.read_text() == '{"row": 0}\n'


@pytest.mark.parametrize("write", WRITES[:2])
def test_rows_that_another_has_added_are_never_cut(journal, write):
    other = Journal(journal.path)
    list(other.read())
    other.extend({"row": n} for n in range(1, 51))
    with pytest.raises(WtvError, match="has changed"):
        write(journal)
    assert len(list(Journal(journal.path).read())) == 51


def test_a_full_disk_is_named_and_spoils_no_row(journal, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(WtvError, match=r"room for .*rows\.jsonl"):
        patch.setattr(os, "fsync", full)
        journal.extend([{"row": 1}])
    offsets = journal.extend([{"row": 2}, {"row": 3}])
    assert list(journal.at(offsets[::-1])) == [{"row": 3}, {"row": 2}]
    assert [row["row"] for _, row in Journal(journal.path).read()] == [0, 2, 3]


def test_a_lock_works_where_only_its_own_descriptor_may_touch_it(journal, monkeypatch):
    """As on SMB, whose locks are mandatory."""
    flock, opening = fcntl.flock, Path.open

    def refusing(path, *args, **options):
        if path.suffix == ".lock":
            raise PermissionError(errno.EACCES, "Permission denied")
        return opening(path, *args, **options)

    def locking(*args):
        flock(*args)
        monkeypatch.setattr(Path, "open", refusing)

    monkeypatch.setattr(fcntl, "flock", locking)
    with Lock(journal.path) as lock:
        journal.extend([{"row": 1}])
        with pytest.raises(WtvError, match="Another run is writing"), Lock(journal.path):
            pass
    assert not lock.path.exists()
