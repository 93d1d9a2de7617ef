"""The keywords of the public functions: their help, their ranges and their checks.

A function's signature and docstring are the one place that declares its options. `wtv.cli.build`
makes the command from them. The docstring explains a keyword under `Args:`, unless SHARED does.
In an entry, `name (METAVAR): Text.`, a sentence that starts with "Default:" states a default that
is computed, and one that starts with "In Python" is left out of the command's help.
"""

import inspect
import math
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from numbers import Real
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar, get_args, get_origin

from wtv import messages
from wtv.errors import WtvError, listing
from wtv.io.guard import guarded
from wtv.options import Range

P = ParamSpec("P")
R = TypeVar("R")

SHARED = r"""
input: The problems, as a file, a folder or a hub data set. In Python, also a DataFrame or a list.
column (ROLE=NAME): Give a column its role, such as problem or answer. In Python, also a dict.
where (COLUMN=VALUE): Take only the rows with this value, or with != only the others. In Python,
    also a dict.
limit: Take the first N problems.
shuffle (SEED): Let `limit` take its problems at random, drawn with this seed.
graded: Graded answers, in one file or several. In Python, also DataFrames, or a dict that names
    each model's.

model (NAME): A hub name or a folder. In Python, also the result of `wtv.load_model`.
revision: The branch, tag or commit of a hub model.
device: Where to compute.
dtype: The model's precision. auto is the checkpoint's on CUDA, and float32 on a CPU.
trust_remote_code: Run code that comes with the model.
plain: Turn every speed-up off, as for a bug report.
gpus: Start N workers on this node.
tensor_parallel (K): Let each K workers share one copy of the model.
batch_size: The rows in a local model's batch. Default: from free memory.

base_url (URL): Send the requests to this OpenAI-compatible endpoint.
tokenizer (NAME): The hub name or folder of the model's tokenizer, for vLLM or SGLang.
api_key_env (NAME): The environment variable that holds the endpoint's key. Default:
    OPENAI_API_KEY for OpenAI, WTV_API_KEY for others.
concurrency: The requests to send at a time. Default: 512 at vLLM or SGLang, 8 elsewhere.
retries: How often to retry a request.
timeout (SECONDS): How long to wait for a reply. Default: a day at vLLM or SGLang, 1800 elsewhere.
extra_body: More fields for each request.

prompt: The form of the prompt. auto is chat where the tokenizer has a chat template.
system: The system prompt.
template (FILE): A text that holds {problem} once, to wrap each problem.
template_args: Variables of the chat template, such as enable_thinking.
instruction: The text that follows the problem, or '' for none. Default: a request for a boxed
    answer, unless `template` is given.
cue: The text that forces an answer, with {answer} once and \n for a line break. Default: the
    wording that best brings back the model's own answers.

samples: The number of answers to each problem.
max_new_tokens: The longest answer, reasoning included. Default: 2048; 32768 for a thinking model;
    or the endpoint's own.
temperature: The sampling temperature. Default: 0 for one sample, 0.7 for several; a thinking
    model's or endpoint's own.
top_p: Sample from this share of the probability.
top_k: Sample from this many tokens. 0 keeps them all.
stop: End an answer at this text.
reasoning_effort (LEVEL): How hard a reasoning model thinks, local or at an endpoint.

ablate (FILE.npz): Set saved directions to their mean at every token, in their layer and all later
    ones.
concept (NAME): The direction to take, if the file has several.
random_direction (SEED): As a control, take random directions of the same layer in its place.
min_pairs: The fewest usable word pairs of a concept.

unseen (INPUT): A control: similar problems that the model never saw.
reference_model (NAME): A model that saw none of the input, at best the checkpoint that training
    began from.
parts (LIST): What to measure: the problem, and any of answer, solution, chat (the chat form), reply
    (the solution's start as a reply), confidence (in its own reply), cut (cut problems) and, in
    an audit, solve (each problem and its twin).
completion_tokens: Also let the model complete each text, for at most this many tokens.

kinds (LIST): The kinds of variant to make.
variants: The number of variants of each kind for each problem.
template_files (FILE.py): Run this Python file, and use its problem templates too.

dump: A dump from `wtv extract` or `wtv import`. In Python, also the result of `wtv.open`.
layers: The layers to take: all, or a list such as embed,0,5-8,-1,final.
layer: The layer to take. Default: the middle one.
pool (POOL): The vector that stands for a problem, such as mean or last. Default: mean.
roles (LIST): The tokens to use: template, problem, response, or its parts reasoning and final.
labels (FILE): More columns, joined by problem or id. A graded file serves. In Python, also a
    DataFrame.
sample: Use a random sample if there are more problems than this.
distance: The distance between two states.
colour (COLUMN): Colour the dots by this column.
k: The number of clusters. Default: that of the best silhouette.

plot (FILE): Save the figure as .png, .svg or .pdf.
seed: The seed of every random choice.
overwrite: Replace an existing result.
"""
# A `Range` in a keyword's annotation takes the place of these.
RANGES = {
    **dict.fromkeys(("limit", "samples", "max_new_tokens", "max_tokens"), Range(1)),
    **dict.fromkeys(("gpus", "tensor_parallel", "batch_size", "concurrency"), Range(1)),
    **dict.fromkeys(("retries", "temperature", "top_k", "random_direction"), Range(0)),
    **dict.fromkeys(("seed", "shuffle"), Range(0, 2**32 - 1)),
    "timeout": Range(0, 10**6, above=True),
    "top_p": Range(0, 1, above=True),
    "variants": Range(1, 1000),
    "completion_tokens": Range(0),
    "min_pairs": Range(2),
    "sample": Range(10),
}


class Entry(NamedTuple):
    """One keyword's help."""

    metavar: str
    text: str


def parse_entries(text: str) -> dict[str, Entry]:
    found = re.findall(r"^(\w+)(?: \((.*?)\))?: (.*(?:\n .*)*)", textwrap.dedent(text), re.M)
    return {name: Entry(metavar, " ".join(words.split())) for name, metavar, words in found}


SHARED_ENTRIES = parse_entries(SHARED)
messages.KEYWORDS.update(SHARED_ENTRIES)


def explain(function: Callable[..., Any]) -> tuple[str, dict[str, Entry], str]:
    """A function's description, the help of each parameter, and what it says of its result."""
    text, _, returns = inspect.cleandoc(function.__doc__ or "").partition("\n\nReturns:\n")
    description, _, own = text.partition("\n\nArgs:\n")
    entries, names = SHARED_ENTRIES | parse_entries(own), inspect.signature(function).parameters
    if missing := [name for name in names if name not in entries]:
        raise TypeError(f"The docstring of {function.__name__} lacks {listing(missing)} in Args.")
    return description, {name: entries[name] for name in names}, returns


def parts_of(hint: Any) -> Iterator[Any]:
    """The annotation, and all that is nested in it."""
    yield hint
    if get_origin(hint) is not Literal:
        for each in get_args(hint):
            yield from parts_of(each)


def choices_of(parameter: inspect.Parameter) -> list[Any]:
    literals = [part for part in parts_of(parameter.annotation) if get_origin(part) is Literal]
    return [choice for literal in literals for choice in get_args(literal)]


def range_of(parameter: inspect.Parameter) -> Range | None:
    own = (part for part in parts_of(parameter.annotation) if isinstance(part, Range))
    return next(own, RANGES.get(parameter.name))


def public(function: Callable[P, R]) -> Callable[P, R]:
    """Complete a public function's docstring, and check its arguments before any work starts."""
    parameters, run = inspect.signature(function).parameters, guarded(function)
    messages.KEYWORDS.update(parameters)
    messages.SWITCHES.update(name for name, each in parameters.items() if each.default is False)
    for parameter in parameters.values():
        messages.CHOICES.update(map(str, choices_of(parameter)))

    @wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        for name in kwargs.keys() & parameters.keys():
            kwargs[name] = _checked(parameters[name], kwargs[name])
        return run(*args, **kwargs)

    if function.__doc__:  # python -OO drops docstrings
        checked.__doc__ = _whole_docstring(function)
    return checked


def _checked(parameter: inspect.Parameter, value: Any) -> Any:
    """The value, with a choice in lower case."""
    flag = "--" + parameter.name.replace("_", "-")
    choices, bounds = choices_of(parameter), range_of(parameter)
    if choices and isinstance(value, str):
        value = value.lower()
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    for each in value if is_list and (choices or bounds) else [value]:
        # A device has more forms, such as cuda:1, and is checked where it is opened.
        if choices and each is not None and each not in choices and parameter.name != "device":
            raise WtvError(f"{flag} must be one of {listing(choices)}, not {each!r}.")
        if bounds and isinstance(each, Real) and not (math.isfinite(each) and bounds.holds(each)):
            raise WtvError(f"{flag} must be {bounds.in_words()}, not {each}.")
    return value


def _whole_docstring(function: Callable[..., Any]) -> str:
    description, entries, returns = explain(function)
    lines = [
        textwrap.fill(
            f"{name}: {entry.text}", 92, initial_indent=" " * 4, subsequent_indent=" " * 8
        )
        for name, entry in entries.items()
    ]
    sections = {"Args": "\n".join(lines), "Returns": returns}
    return "\n\n".join(
        [description, *(f"{key}:\n{text}" for key, text in sections.items() if text)]
    )
