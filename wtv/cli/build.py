"""Make a command from the signature and the docstring of its public function."""

import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any, Literal, get_origin

import click

import wtv
import wtv.options
from wtv.cli.common import Command, resumable, same_command, show
from wtv.keywords import Entry, choices_of, explain, parts_of, range_of

FUNCTIONS = {"import": "import_vectors", "problems": "make_problems", "report": "write_report"}
ONLY_IN_PYTHON = {"report before", "report after", "report summary"}
REQUIRED = {"perturb out"}  # the function may just return what the command has to write
# The flags of a keyword, where it has others than its own name. A key may name a command first.
FLAGS = {
    "layers": "--layers --layer",
    "report layers": "--layers",
    "colour": "--colour --color",
    "neighbours": "--neighbours --neighbors",
    "dimensions": "--dimensions --dims",
    "k": "-k",
    "pca k": "-k --components",
    "samples": "-n --samples",
    "count": "-n --count",
    "solve max_new_tokens": "--max-new-tokens --max-tokens",
    "study max_new_tokens": "--max-new-tokens --max-tokens",
    "pack": "--pack/--no-pack",
    "compile": "--compile/--no-compile",
    "key": "--key --dataset",
    "kind": "--as",
    "targets": "--target",
    "template_files": "--templates",
    "list_only": "--list",
}

# It gets a function's result, whether --json was given, and the function's keywords.
Printer = Callable[[Any, bool, Mapping[str, Any]], None]


def build(name: str, printer: Printer | None = None, saved: str = "") -> Command:
    """The command `name`. By default it prints a `Result`; a printer's docstring joins its help.

    `saved` names what a command that can resume has stored when it is stopped.
    """
    function = FUNCTIONS.get(name, name)
    header = read_header(function)
    description, entries, _ = explain(header)
    parameters = [
        each
        for each in inspect.signature(header).parameters.values()
        if f"{name} {each.name}" not in ONLY_IN_PYTHON
    ]
    spelled = {each.name: _spellings(name, each) for each in parameters}

    def as_help(text: str) -> str:
        text = re.sub(r"\s+In Python\b.*?\.(?=\s|$)", "", text, flags=re.S)
        return re.sub(r"`(\w+)`", lambda found: spelled.get(found[1], [found[0]])[0], text)

    paragraphs = [as_help(description)]
    params: list[click.Parameter] = []
    for each in parameters:
        entry = Entry(entries[each.name].metavar, as_help(entries[each.name].text))
        if _is_argument(each):
            paragraphs.append(f"{spelled[each.name][0]}: {entry.text}")
            params.append(_argument(each))
        else:
            if f"{name} {each.name}" in REQUIRED:
                each = each.replace(default=each.empty)
            params.append(_option(each, spelled[each.name], entry))
    if name != "report":
        params.append(click.Option(["--json", "as_json"], is_flag=True, help="Print JSON records."))
    if printer and printer.__doc__:
        paragraphs.append(inspect.cleandoc(printer.__doc__))

    def run(as_json: bool = False, **keywords: Any) -> None:
        again = same_command(keywords.get("overwrite", False))
        with resumable(f"{saved} are safe: {again} resumes.") if saved else nullcontext():
            result = getattr(wtv, function)(**keywords)
        if printer:
            printer(result, as_json, keywords)
        else:
            show(result, as_json)

    return Command(name, callback=run, params=params, help="\n\n".join(paragraphs))


def read_header(function: str) -> Callable[..., None]:
    """A public function without its body, read from its source so that --help imports no torch.

    Its defaults are literals or constants of `wtv.options`. Any type from elsewhere, such as a
    path, a model or a table, counts as `str`, which is what the command line gives for it.
    """
    path = Path(wtv.__file__).parents[1] / f"{wtv.HOMES[function].replace('.', '/')}.py"
    pattern = rf'^def {function}\((.*?)\) -> [^\n]*\n\s*(r?""".*?""")'
    parameters, docstring = re.findall(pattern, path.read_text("utf-8"), re.M | re.S)[0]
    names: dict[str, Any] = dict.fromkeys(re.findall(r"\b[A-Z][a-z]\w*", parameters), str)
    names |= {"Sequence": Sequence, "Mapping": Mapping, "Literal": Literal, "Annotated": Annotated}
    names |= {"Graded": Sequence[str], "Pair": tuple[str, str], **vars(wtv.options)}
    exec(f"def {function}({parameters}):\n    {docstring}", names)
    return names[function]


def _is_argument(parameter: inspect.Parameter) -> bool:
    return parameter.kind is not parameter.KEYWORD_ONLY and parameter.name != "out"


def _spellings(command: str, parameter: inspect.Parameter) -> list[str]:
    """A parameter's names on the command line, with the one for prose first."""
    name = parameter.name
    if _is_argument(parameter):
        return [name.upper()]
    flags = FLAGS.get(f"{command} {name}") or FLAGS.get(name) or "--" + name.replace("_", "-")
    return sorted(flags.split(), key=lambda flag: flag.lstrip("-") != name)


def _types(parameter: inspect.Parameter) -> list[Any]:
    return [get_origin(part) or part for part in parts_of(parameter.annotation)]


def _argument(parameter: inspect.Parameter) -> click.Argument:
    count = -1 if Sequence in _types(parameter) else 1
    required = parameter.default is parameter.empty
    return click.Argument([parameter.name], nargs=count, required=required)


def _option(parameter: inspect.Parameter, flags: list[str], entry: Entry) -> click.Option:
    """An option can be repeated if its default is a tuple."""
    types, default, choices = _types(parameter), parameter.default, choices_of(parameter)
    is_repeatable = isinstance(default, tuple)
    text, _, computed = entry.text.partition(" Default: ")
    text += " Repeatable." if is_repeatable else ""
    text += f"  [default: {computed.removesuffix('.')}]" if computed else ""
    settings: dict[str, Any] = {"multiple": is_repeatable, "nargs": 2 if tuple in types else 1}
    settings |= {"required": True} if default is parameter.empty else {"default": default}
    metavar = None
    if isinstance(default, bool):
        settings = {"is_flag": True, "default": default}
    elif choices:
        settings["type"] = click.Choice(choices, case_sensitive=False)
    elif Mapping in types and not is_repeatable:
        settings["callback"], metavar = _json_object, "JSON"
    elif float in types and is_repeatable:
        settings |= {"callback": _numbers, "type": str}
    elif str not in types and {int, float} & set(types):
        settings["type"], metavar = _number(parameter, int in types), "N" if int in types else "X"
    metavar = entry.metavar or metavar
    return click.Option([*flags, parameter.name], help=text, metavar=metavar, **settings)


def _number(parameter: inspect.Parameter, is_whole: bool) -> Any:
    if not (bounds := range_of(parameter)):
        return int if is_whole else float
    kind: Any = click.IntRange if is_whole else click.FloatRange
    return kind(bounds.low, bounds.high, min_open=bounds.above)


def _json_object(_context: click.Context, _option: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise click.BadParameter("Give a JSON object, such as '{\"enable_thinking\": false}'.")
    return value


def _numbers(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> Any:
    """Both `--eps 0.8 --eps 0.9` and `--eps 0.8,0.9` give two numbers."""
    try:
        return tuple(float(item) for item in ",".join(texts).replace(",", " ").split())
    except ValueError:
        raise click.BadParameter(f"Give numbers such as 0.8,0.95, not {','.join(texts)}.") from None
