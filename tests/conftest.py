import socket
from pathlib import Path

import pytest
from click.testing import CliRunner

from wtv.cli.main import main

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"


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
