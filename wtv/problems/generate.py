"""Fresh problems from templates, each with an answer on which two methods agree."""

import random
import runpy
import traceback
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any

import pandas as pd

from wtv.errors import WtvError, listing
from wtv.io.export import check_table_path, write_table
from wtv.io.files import PathLike
from wtv.keywords import public
from wtv.options import Range
from wtv.problems.names import as_names, same
from wtv.problems.templates import algebra, counting, geometry, number_theory
from wtv.problems.templates.base import LEVELS, Draw, Problem, Template, latex

SAMPLE = Path(__file__).parent / "data" / "sample.jsonl"  # what `generate()` gives
TRIES = 50  # draws before a template counts as having nothing new at a level


def load_templates(files: Sequence[PathLike] = ()) -> dict[str, Template]:
    """The bundled templates and those in the user's Python files, which are run."""
    templates: dict[str, Template] = {}
    for module in (algebra, number_theory, geometry, counting):
        templates |= _defined_in(vars(module))
    for path in [files] if isinstance(files, str | Path) else files:
        if not Path(path).is_file():
            raise WtvError(f"{path} is not a file of templates.")
        try:
            own = _defined_in(runpy.run_path(str(path)))
        except Exception as error:
            raise WtvError(f"{path} cannot be run: {_cause(error, str(path))}") from error
        if not own:
            raise WtvError(f"{path} defines no template. Mark each function with @template.")
        if taken := own.keys() & templates.keys():
            raise WtvError(f"{path}: there is already a template {listing(taken)}. Rename yours.")
        templates |= own
    return templates


def _defined_in(namespace: dict[str, Any]) -> dict[str, Template]:
    return {value.name: value for value in namespace.values() if isinstance(value, Template)}


def _cause(error: Exception, path: str) -> str:
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
    return f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")


def select(templates: dict[str, Template], only: Sequence[str]) -> list[Template]:
    """The templates with one of these names or domains, or all of them."""

    def matches(template: Template, name: str) -> bool:
        return same(template.name, name) or same(template.domain, name)

    for name in only:
        if not any(matches(template, name) for template in templates.values()):
            raise WtvError(f"No template or domain is called {name}. See `wtv problems --list`.")
    return [t for t in templates.values() if not only or any(matches(t, name) for name in only)]


def instance(template: Template, level: int, seed: int, redraw: str = "") -> Problem:
    """The checked problem of a seed. Each `redraw` gives the same words with other numbers."""
    where = f"Template {template.name} (level {level}, seed {seed})"
    try:
        problem = template.make(Draw(level, f"words {seed}", f"numbers {seed} {redraw}"))
    except Exception as error:
        cause = _cause(error, template.make.__code__.co_filename)
        raise WtvError(f"{where} failed: {cause}") from error
    if not isinstance(problem, Problem):
        raise WtvError(f"{where} must return a Problem, not {problem!r:.60}.")
    if problem.answer != problem.check:
        raise WtvError(
            f"{where}: the answer is {problem.answer}, but the check gives {problem.check}, "
            f"for: {problem.text}"
        )
    return problem


def worked_solution(problem: Problem) -> str | None:
    ending = rf"The answer is $\boxed{{{latex(problem.answer)}}}$."
    return f"{problem.solution} {ending}" if problem.solution else None


@public
def make_problems(
    *,
    count: Annotated[int, Range(1, 10**7)] = 200,
    out: PathLike | None = None,
    only: str | Sequence[str] = (),
    level: Annotated[int | Sequence[int], Range(1, 3)] = (),
    template_files: Sequence[PathLike] = (),
    list_only: bool = False,
    seed: int = 0,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Generate fresh problems with checked answers.

    Args:
        count: The number of problems.
        out (FILE): Write the problems as .jsonl, .csv or .parquet.
        only (LIST): Use only these templates or domains.
        level: The size of the numbers. Default: all in turn.
        list_only: List the templates instead, each with an example.
    """
    names = as_names(only)
    if list_only:
        return pd.DataFrame(
            {"template": t.name, "domain": t.domain, "example": instance(t, 1, seed).text}
            for t in select(load_templates(template_files), names)
        )
    levels = [level] if isinstance(level, int) else list(level or LEVELS)
    if out is not None:
        check_table_path(out, overwrite)
    table = generate(count, seed=seed, only=names, levels=levels, template_files=template_files)
    if out is not None:
        write_table(table, out, overwrite)
    return table


def generate(
    count: int = 200,
    *,
    seed: int = 0,
    only: Sequence[str] = (),
    levels: Sequence[int] = LEVELS,
    template_files: Sequence[PathLike] = (),
) -> pd.DataFrame:
    """`count` distinct problems, taking the templates and the levels in turn."""
    templates = select(load_templates(template_files), only)
    rows = list(islice(_fresh_rows(templates, levels, random.Random(seed)), count))
    if len(rows) < count:
        raise WtvError(
            f"These templates gave only {len(rows):,} distinct problems, not {count:,}. "
            "Ask for fewer, or allow more templates or levels."
        )
    return pd.DataFrame(rows)


def _fresh_rows(
    templates: list[Template], levels: Sequence[int], rng: random.Random
) -> Iterator[dict[str, Any]]:
    # Shuffled, and with staggered levels, so that the first few rows are already a fair mix.
    order = rng.sample(templates, len(templates))
    turns = [
        (template, levels[(start + i) % len(levels)])
        for start in range(len(levels))
        for i, template in enumerate(order)
    ]
    seen: set[str] = set()
    spent: set[tuple[Template, int]] = set()
    for template, level in cycle(turns):
        if spent == set(turns):
            return
        for _ in range(0 if (template, level) in spent else TRIES):
            seed = rng.getrandbits(40)
            if (problem := instance(template, level, seed)).text not in seen:
                seen.add(problem.text)
                yield _row(template, level, seed, problem)
                break
        else:
            spent.add((template, level))


def _row(template: Template, level: int, seed: int, problem: Problem) -> dict[str, Any]:
    return {
        "id": f"{template.name}-{level}-{seed}",  # all that is needed to draw it again
        "problem": problem.text,
        "answer": latex(problem.answer),
        "solution": worked_solution(problem),
        "domain": template.domain,
        "difficulty": template.difficulty + level - 1,
        "template": template.name,
    }


def with_new_numbers(
    templates: dict[str, Template], name: Any, text: str, salt: str
) -> Problem | None:
    """A generated problem, given by id and text, with other numbers and another answer.

    None if no template made exactly this text, as then none can recompute its answer.
    """
    stem, *numbers = str(name).rsplit("-", 2)
    if stem not in templates or len(numbers) != 2 or not all(map(str.isdecimal, numbers)):
        return None
    level, seed = map(int, numbers)
    if level not in LEVELS or (original := instance(templates[stem], level, seed)).text != text:
        return None
    variants = (instance(templates[stem], level, seed, f"{salt} {i}") for i in range(TRIES))
    return next((v for v in variants if v.answer != original.answer and v.text != text), None)
