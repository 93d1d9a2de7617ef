"""Every command is a public function with the same options and defaults."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import click
import pytest

import wtv
from scripts.reference import RENAMED
from wtv.cli.main import main

ONLY_PRINTING = {"as_json"}
ONLY_IN_PYTHON = {"report": {"before", "after", "summary"}}


def command_defaults(command):
    """What the command's callback gets for each option that is left out."""
    context = command.make_context(command.name, [], resilient_parsing=True)
    return {name: value for name, value in context.params.items() if name not in ONLY_PRINTING}


def comparable(default):
    return list(default) if isinstance(default, tuple | list) else default


@pytest.mark.parametrize("name", sorted(main.commands))
def test_a_command_and_its_function_have_the_same_options(name):
    command, function = main.commands[name], getattr(wtv, RENAMED.get(name, name))
    parameters = inspect.signature(function).parameters
    defaults = command_defaults(command)
    assert set(parameters) - ONLY_IN_PYTHON.get(name, set()) == set(defaults)
    assert function.__doc__
    for option in command.params:
        if option.name in ONLY_PRINTING or option.required:
            continue
        parameter = parameters[option.name]
        assert comparable(parameter.default) == comparable(defaults[option.name]), option.name
        if isinstance(option, click.Option):
            assert parameter.kind is inspect.Parameter.KEYWORD_ONLY, option.name


@pytest.mark.parametrize(
    "name", ["audit", "extract", "grade", "memorization", "solve", "study", "trace"]
)
def test_a_key_without_an_address_is_refused(name, tmp_path):
    rows = [{"problem": "1 + 1?", "answer": "2", "model_generation": "2"}]
    options = {"api_key_env": "KEY", "out": tmp_path / "out.jsonl"}
    if name != "grade":
        options["model"] = tmp_path / "never opened"
    with pytest.raises(wtv.WtvError, match="--api-key-env needs --base-url"):
        getattr(wtv, name)(rows, **options)


def test_editors_and_dir_see_the_same_names():
    tree = ast.parse(Path(wtv.__file__).read_text(encoding="utf-8"))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    typed = {name.asname: node.module for node in imports for name in node.names if name.asname}
    assert set(typed) == set(wtv.__all__) <= set(dir(wtv))
    for name, module in typed.items():
        assert getattr(wtv, name).__module__ == module


def test_importing_wtv_loads_no_library():
    code = "import sys, wtv; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not modules & {"torch", "numpy", "pandas", "h5py", "click"}
