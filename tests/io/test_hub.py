"""A data set of the hub, on a node that cannot reach the hub."""

import huggingface_hub
import pytest

from wtv.errors import WtvError
from wtv.io import hub

datasets = pytest.importorskip("datasets")


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The cached files of lab/set."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "datasets--lab--set" / "snapshots" / ("1" * 40)
    folder.mkdir(parents=True)
    for split in ("train", "test"):
        (folder / f"{split}.csv").write_text(f"problem\n{split}?\n")
    return folder


def test_a_split_that_was_read_before(snapshot, monkeypatch):
    with pytest.raises(WtvError, match="neither a file nor a readable data set"):
        hub.dataset_files("lab/set:test")
    with monkeypatch.context() as online:
        online.setattr(hub, "_resolved", lambda *_: [snapshot / "test.csv"])
        hub.dataset_files("lab/set:test")
    assert hub.dataset_files("lab/set:test") == [snapshot / "test.csv"]
    (snapshot / "test.csv").unlink()
    with pytest.raises(WtvError):
        hub.dataset_files("lab/set:test")


def test_a_data_set_that_was_downloaded_whole(snapshot):
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs" / "main").write_text(snapshot.name)
    assert hub.dataset_files("lab/set:test") == [snapshot / "test.csv"]
