import socket
from importlib.util import find_spec
from pathlib import Path

import pytest
import tiny
from click.testing import CliRunner
from fake_api import write_rows

import wtv
from wtv.cli.main import main
from wtv.messages import FLAGS_VARIABLE

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"

PROBLEMS = [
    "Add 2 and 3.",
    "1+1",
    "What is the last digit of $7^{2024}$? Explain.",
    "Add 2 and 3. Then double it.",  # another prompt is its prefix
    "Add 2 and 3.",  # a duplicate
    "x",
    "Stop</s>here, é",  # the end-of-text token inside a prompt
]


@pytest.fixture(scope="session")
def shared():
    """The folder of public data files beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("the public data files (../shared/data) are not here")
    return SHARED


@pytest.fixture
def port():
    """A free port on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture(scope="session")
def cli():
    """Run `wtv` in this process. A traceback fails the test, and so does the wrong status."""

    def run(*args, fails=False):
        result = CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)
        assert (result.exit_code != 0) == fails, result.output
        return result

    return run


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"), "llama", chat=tiny.CHAT)


@pytest.fixture
def generations(monkeypatch):
    """The list of all that a local model generates during the test."""
    from wtv.engine.generate import engine

    generate, made = engine.generate, []

    def recorded(*arguments, **options):
        for generation in generate(*arguments, **options):
            made.append(generation)
            yield generation

    monkeypatch.setattr(engine, "generate", recorded)
    return made


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.h5"


@pytest.fixture
def extract(out):
    """Extract every pool of some awkward problems into `out`. Returns the worker's record."""

    def run(model, problems=PROBLEMS, **options):
        defaults = {"pool": "last,mean,problem_last,tokens", "device": "cpu", "overwrite": True}
        return wtv.extract(problems, model=model, out=out, **defaults | options)[0]

    return run


@pytest.fixture(autouse=True)
def flags_in_messages(monkeypatch):
    """Tests read a message as the source spells it. test_interface.py reads them as Python does."""
    monkeypatch.setenv(FLAGS_VARIABLE, "1")


@pytest.fixture(autouse=True)
def quick_retries_and_no_keys(monkeypatch):
    if find_spec("openai"):  # scripts/check_install runs tests without the extras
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


@pytest.fixture(scope="session", params=["chromium", "firefox"])
def started_browser(request, tmp_path_factory):
    from browsers import Browser  # only these tests need Selenium

    browser = Browser(request.param, tmp_path_factory.mktemp("downloads"))
    yield browser
    browser.driver.quit()


@pytest.fixture
def browser(started_browser):
    """A script error, a request, or a user's text that ran as code fails the test."""
    started_browser.faults.clear()
    yield started_browser
    assert not started_browser.faults
    assert started_browser.run("return window.ran") is None
    fetched = started_browser.run(
        "return performance.getEntriesByType('resource').map(e => e.name)"
    )
    assert not [name for name in fetched if not name.startswith(("data:", "blob:"))]
