"""The parts that all commands share: errors, logging, an orderly stop and the printed table.

Modules of this package import no heavy library at the top, which keeps `wtv --help` instant.
"""

import atexit
import gc
import json
import logging
import os
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import click
from rich.cells import cell_len

from wtv.errors import WorkerLost, WtvError
from wtv.messages import FLAGS_VARIABLE, log

if TYPE_CHECKING:
    import pandas as pd

    from wtv.analysis.result import Result


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + record.getMessage(), err=True)


@cache
def _avoid_full_collections() -> None:
    """Importing torch or scikit-learn makes a million objects that live to the end.

    Full collections over them, during the import and at exit, take seconds and free nothing.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(_leave_without_collecting)


def _leave_without_collecting() -> None:
    if "triton" not in sys.modules:  # it would list its uncollected objects as leaks, in 30 lines
        gc.freeze()


def _ask_for_huge_pages() -> None:
    """torch reads this at its first tensor. Page faults would take most of a model's load."""
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


class Command(click.Command):
    """Sends wtv's log to stderr, and turns a user's error into a short message."""

    def __init__(self, name: str | None, **settings: Any) -> None:
        context = {"help_option_names": ["-h", "--help"], "show_default": True}
        super().__init__(name, context, **settings)

    def invoke(self, ctx: click.Context) -> Any:
        handler, before = _Stderr(), os.environ.get(FLAGS_VARIABLE, "")
        os.environ[FLAGS_VARIABLE] = "1"
        log.setLevel(logging.INFO if _is_first_worker() else logging.WARNING)
        log.addHandler(handler)
        _avoid_full_collections()
        _ask_for_huge_pages()
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when the reader of stdout has gone
        except (WtvError, OSError) as error:
            raise click.ClickException(str(error)) from error
        finally:
            log.removeHandler(handler)
            os.environ[FLAGS_VARIABLE] = before


def _is_first_worker() -> bool:
    """Under torchrun, every worker would say the same, so only the first speaks."""
    return os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK", "0") == "0"


def same_command(overwrite: bool) -> str:
    """The command that resumes a run."""
    return "the same command without --overwrite" if overwrite else "the same command"


@contextmanager
def resumable(advice: str) -> Iterator[None]:
    """A scheduler's SIGTERM ends a run as Ctrl-C does, with its finished work stored.

    Under torchrun, every worker but the first ends with the block, so a result is printed once.
    """
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        click.echo(f"Stopped. {advice}", err=True)
        raise SystemExit(130) from None
    except WorkerLost as error:
        raise WorkerLost(advice) from error
    finally:
        signal.signal(signal.SIGTERM, before)
    if not _is_first_worker():
        raise SystemExit(0)


def emit(table: "pd.DataFrame | Sequence[Mapping[str, Any]]", as_json: bool) -> None:
    """Print a result to stdout, as an aligned table or as a JSON list of records."""
    from wtv.io.export import plain

    rows: Any = table if isinstance(table, Sequence) else table.to_dict("records")
    records = [plain(row) for row in rows]
    if as_json:
        click.echo(json.dumps(records, indent=1, ensure_ascii=False, default=str))
    elif records:
        click.echo(_aligned(records))


def show(result: "Result", as_json: bool) -> None:
    """Print a result's table to stdout, and its findings to stderr."""
    emit(result.table if as_json else result.summary(), as_json)
    for finding in result.findings:
        click.echo(_cell(finding), err=True)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if isinstance(value, list):
        return ", ".join(map(_cell, value))
    # A problem's line breaks and escape codes must not reach the terminal as such.
    return "-" if value is None else "".join(c if c.isprintable() else " " for c in str(value))


def _aligned(records: list[dict[str, Any]]) -> str:
    columns = []
    for name in dict.fromkeys(key for record in records for key in record):
        values = [record.get(name) for record in records]
        cells = [_cell(name), *map(_cell, values)]
        width = max(map(cell_len, cells))  # a CJK character takes two cells
        numeric = all(isinstance(value, int | float | None) for value in values)
        gaps = [" " * (width - cell_len(cell)) for cell in cells]
        pairs = zip(gaps, cells, strict=True)
        columns.append([gap + cell if numeric else cell + gap for gap, cell in pairs])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))
