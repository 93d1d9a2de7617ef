"""What a command leaves on stderr as Python ends."""

import subprocess
import sys

import pytest

PROGRAM = """
import atexit, os, triton
atexit.register(os.write, 2, b"a late error")
from wtv.cli.common import Command
Command("nothing", callback=lambda: None)([])
"""


def test_a_late_error_shows_and_nothing_else():
    pytest.importorskip("triton")
    ended = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, check=True)
    assert ended.stderr == b"a late error"
