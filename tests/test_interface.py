"""Every command is a public function with the same options and defaults."""

import builtins
import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import click
import pytest

import wtv
from wtv.cli.build import FUNCTIONS
from wtv.cli.main import main
from wtv.keywords import choices_of, parts_of
from wtv.messages import FLAGS_VARIABLE, log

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
    command, function = main.commands[name], getattr(wtv, FUNCTIONS.get(name, name))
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


FUNCTIONS_OF_WTV = [name for name in wtv.HOMES if name.islower()]


@pytest.mark.parametrize("name", sorted(FUNCTIONS_OF_WTV))
def test_a_function_has_hints_and_help_for_everything(name):
    function = getattr(wtv, name)
    hints, parameters = typing.get_type_hints(function), inspect.signature(function).parameters
    assert set(hints) == {*parameters, "return"}
    explained = re.findall(r"^    (\w+): \S", inspect.getdoc(function), re.M)
    assert explained[: len(parameters)] == list(parameters)
    for result in parts_of(hints["return"]):
        if getattr(result, "__module__", "").startswith("wtv"):
            assert getattr(wtv, result.__name__) is result


@pytest.mark.parametrize("name", sorted(main.commands))
def test_a_command_offers_the_choices_of_its_function(name):
    parameters = inspect.signature(getattr(wtv, FUNCTIONS.get(name, name))).parameters
    for option in main.commands[name].params:
        if option.name in parameters:
            offered = list(getattr(option.type, "choices", []))
            assert offered == choices_of(parameters[option.name]), option.name


def test_an_editor_can_check_a_users_script():
    """The choices of `dtype` are a Literal, in a package that says it is typed."""
    assert Path(wtv.__file__).with_name("py.typed").exists()
    for function in (wtv.load_model, wtv.solve, wtv.extract):
        hint = typing.get_type_hints(function)["dtype"]
        assert hint == typing.Literal["auto", "float32", "bfloat16", "float16"]


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"dtype": "flaot32"}, "`dtype`"),
        ({"limit": 0}, "`limit`"),
        ({"top_p": 0}, "`top_p`"),
        ({"temperature": float("nan")}, "`temperature`"),
        ({"api_key_env": "KEY"}, "`base_url`"),
    ],
)
def test_a_python_caller_is_told_about_keywords(keywords, named, tmp_path, monkeypatch):
    monkeypatch.delenv(FLAGS_VARIABLE)
    with pytest.raises(wtv.WtvError, match=named) as refusal:
        wtv.solve(["1 + 1?"], model="never opened", out=tmp_path / "a.jsonl", **keywords)
    assert "--" not in str(refusal.value)


def test_the_command_line_is_told_about_flags(cli, tmp_path, monkeypatch):
    monkeypatch.delenv(FLAGS_VARIABLE)
    out = tmp_path / "problems.jsonl"
    cli("problems", "-n", 1, "--out", out)
    assert "--overwrite" in cli("problems", "--out", out, fails=True).stderr
    with pytest.raises(wtv.WtvError, match="`overwrite=True`"):
        wtv.make_problems(out=out)


@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("Use --pool tokens, or -k.", 'Use `pool="tokens"`, or `k`.'),
        ("Add --column response=NAME.", 'Add `column="response=NAME"`.'),
        ("A sample (--sample, --seed 0).", "A sample (`sample`, `seed=0`)."),
        ("Give --limit --labels FILE too.", "Give `limit` `labels=FILE` too."),
        ("As in --column problem=1 --column id=.", 'As in `column=["problem=1", "id="]`.'),
        ("Add --column 'problem=my text'.", "Add `column='problem=my text'`."),
        ("Use --layers FIRST LAST.", "Use `layers=(FIRST, LAST)`."),
        ("Run `wtv perturb --kinds numbers`.", None),
        ("The server wants --max-model-len 9.", None),
        ("hub/models--seed--k is missing.", None),
    ],
)
def test_errors_notes_and_findings_are_respelled(source, told, caplog, monkeypatch):
    monkeypatch.delenv(FLAGS_VARIABLE)
    assert wtv.dim
    log.warning(source)
    finding = wtv.Result(None, [source]).findings[0]
    assert str(wtv.WtvError(source)) == caplog.messages[0] == finding == (told or source)


def test_a_hint_can_be_followed_in_python(monkeypatch):
    monkeypatch.delenv(FLAGS_VARIABLE)
    rows = [{"one": "Add 2 and 3 to it.", "other": "Take 1 from 7 twice."}]
    with pytest.raises(wtv.WtvError, match='`column="problem='):
        wtv.perturb(rows)
    assert wtv.perturb(rows, column="problem=other").table["problem"][0] == rows[0]["other"]


def test_a_star_import_hides_no_builtin():
    assert not set(wtv.__all__) & set(dir(builtins))
    assert {"open", "map", *wtv.__all__} <= set(dir(wtv))


def test_importing_wtv_loads_no_library():
    code = "import sys, wtv; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not modules & {"torch", "numpy", "pandas", "h5py", "click"}
