"""Every option and documented Python name of commit 72373f0 is still there."""

import inspect
import json
from pathlib import Path
from pkgutil import resolve_name

import pytest

from wtv.cli.main import main

RELEASED = json.loads(Path(__file__).with_name("interface.json").read_bytes())


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_command_keeps_its_options(name):
    flags = {flag for p in main.commands[name].params for flag in (*p.opts, *p.secondary_opts)}
    assert set(RELEASED["commands"][name].split()) <= flags


@pytest.mark.parametrize("name", RELEASED["functions"])
def test_a_function_keeps_its_parameters(name):
    then, now = RELEASED["functions"][name], list(inspect.signature(resolve_name(name)).parameters)
    positional = then["positional"].split()
    assert now[: len(positional)] == positional
    assert set(then["keywords"].split()) <= set(now)
