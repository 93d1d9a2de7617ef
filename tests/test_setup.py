"""`scripts/setup` chooses torch's build by the driver and the cards. Both tools are stand-ins."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SETUP = Path(__file__).parents[1] / "scripts" / "setup"


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("driver", "cards", "torch", "extra"),
    [
        ("13.0", "9.0", "torch==2.13.0", "cuda13"),
        ("12.4", "8.0 8.0", "torch==2.13.0 --index-url cu126", "cuda12"),
        ("12.8", "10.0", "torch==2.11.0 --index-url cu128", "cuda12"),
        ("12.8", "8.6 12.0", "torch==2.11.0 --index-url cu128", "cuda12"),
        ("13.0", "7.0", "torch==2.13.0 --index-url cu126", "cuda12"),
        ("13.0", "7.0 12.0", None, None),
    ],
)
def test_the_build_has_code_for_the_cards(driver, cards, torch, extra, tmp_path):
    (tmp_path / "scripts").mkdir()
    shutil.copy(SETUP, tmp_path / "scripts")
    script(tmp_path / ".venv/bin/pip", "")
    script(tmp_path / ".venv/bin/python", 'shift 4; echo "$@"')
    listing = f'if [ -n "$1" ]; then printf "%s\\n" {cards}; else echo "CUDA Version: {driver}"; fi'
    script(tmp_path / "bin/nvidia-smi", listing)
    environment = os.environ | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    done = subprocess.run(
        tmp_path / "scripts/setup", env=environment, capture_output=True, text=True
    )
    installed = done.stdout.replace("https://download.pytorch.org/whl/", "").splitlines()
    assert installed == ([torch, f"--editable .[all,{extra}]"] if torch else [])
    assert (done.returncode == 0) == bool(torch)
