import pytest
from fake_api import write_rows

from wtv.remote import endpoint


@pytest.fixture(autouse=True)
def quick_retries_and_no_keys(monkeypatch):
    monkeypatch.setattr(endpoint, "FIRST_WAIT", 0.005)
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
