import pytest
from fake_api import write_rows


@pytest.fixture(autouse=True)
def quick_retries_and_no_keys(monkeypatch):
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.002)
    for name in ("OPENAI_API_KEY", "WTV_API_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def problems(tmp_path):
    """Problem n asks for twice n."""
    rows = [
        {"question": f"Double {n}.", "ground_truth": str(2 * n), "subject": "Algebra", "note": n}
        for n in range(12)
    ]
    return write_rows(tmp_path / "problems.jsonl", rows)
