"""`wtv dim`: the effective dimension of each layer, with and without its sinks."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from wtv.analysis.matrices import DEFAULT_ROLES, Matrices, open_matrices
from wtv.analysis.pairing import dump_names, matching_layer, paired_rows, shared_problems
from wtv.analysis.result import Outputs, Result
from wtv.analysis.states import DumpLike, one_or_several
from wtv.analysis.wording import span_by_layer
from wtv.errors import WtvError, listing
from wtv.io.files import PathLike
from wtv.kernels.backend import Backend, Device, select_backend
from wtv.kernels.rows import Rows
from wtv.kernels.spectrum import Spectrum, check_eps, influence_of_rows, measure
from wtv.labels.equal_groups import equal_groups, members
from wtv.labels.load import LabelSource, load_labels
from wtv.labels.variables import Variable
from wtv.layers import LayerSpec
from wtv.progress import progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

ROWS_PER_DIMENSION = 10  # with fewer, d(eps) is still rising with the number of rows
HEADINGS = {
    "first_share": "pc1_share",
    "first_share_without_sinks": "pc1_no_sinks",
    "participation_ratio": "participation",
    "participation_ratio_without_sinks": "part_no_sinks",
}


@dataclass(frozen=True)
class _Matrix:
    """The rows of one spectrum: a layer of a dump, or one group's part of it."""

    source: Matrices
    name: str | None  # of the dump, where there are several
    layer: str
    group: str | None
    rows: Rows
    distinct: int


@dataclass(frozen=True)
class _Measured:
    matrix: _Matrix
    whole: Spectrum
    without_sinks: Spectrum | None  # for token states, unless every one is a sink

    @property
    def main(self) -> Spectrum:
        return self.without_sinks or self.whole


@dataclass(frozen=True, repr=False, eq=False)
class Dimensions(Result):
    """`table` has one row for each dump, layer, group and eps."""

    spectra: list[np.ndarray]  # for each row: the components' shares of the variance, without sinks
    groups: Variable | None  # the column of --by

    def summary(self) -> pd.DataFrame:
        """With shorter headings, and no column that has nothing to say."""
        table = self.table.assign(eps=self.table["eps"].map(str))  # in all its digits
        is_idle = {
            "pool": table["pool"].isna().all(),
            "distinct_rows": (table["distinct_rows"] == table["rows"]).all(),
            "capped": not table["capped"].any(),
            "exact": table["exact"].all(),
        }
        hidden = [name for name, idle in is_idle.items() if idle]
        return table.drop(columns=hidden).rename(columns=HEADINGS)

    def figure(self) -> "Figure":
        from wtv.figures.dimension import dimension_figure  # matplotlib is slow to import

        return dimension_figure(self.table, self.spectra, self.groups)


def dim(
    dump: DumpLike | Sequence[DumpLike],
    *,
    eps: float | Sequence[float] = (0.8,),
    layers: LayerSpec = "all",
    by: str | None = None,
    labels: LabelSource | Sequence[LabelSource] = (),
    group_rows: int | None = None,
    plot: PathLike | None = None,
    pool: str | None = None,
    roles: str | Sequence[str] = DEFAULT_ROLES,
    method: str = "auto",
    seed: int = 0,
    device: Device = "auto",
    overwrite: bool = False,
) -> Dimensions:
    """The least number of principal components that hold the share `eps` of each layer's variance.

    `dump` may also be a .npy matrix. With a list of dumps, each is compared with the first, on
    equally many rows of the problems that all share.
    """
    outputs, backend = Outputs(plot, overwrite=overwrite), select_backend(device)
    shares = list(dict.fromkeys(check_eps(np.atleast_1d(eps).tolist())))
    has_labels = not isinstance(labels, list | tuple) or len(labels) > 0
    if by is None and (has_labels or group_rows):
        raise WtvError("--labels and --group-rows serve --by. Name a column with --by COLUMN.")
    with ExitStack() as stack:
        sources = []
        for each in one_or_several(dump):
            sources.append(stack.enter_context(open_matrices(each, pool, roles)))
            pool = sources[0].pool
        log.info(f"Using {sources[0].describe()}.")
        variable = load_labels(sources[0].dump, labels).variable(by) if by else None
        matrices = _matrices(sources, layers, variable, group_rows, seed)
        found = _measure(matrices, shares, backend, method, seed)
        records = [_record(each, shares, at) for each in found for at in range(len(shares))]
        table = _with_whole_numbers(pd.DataFrame(records))
        if len(sources) > 1:
            table = table.join(_changes(found, backend, seed))
    spectra = [each.main.shares for each in found for _ in shares]
    result = Dimensions(table, _findings(table, matrices[0].rows.width), spectra, variable)
    outputs.save(table, result.figure)
    return result


def _matrices(
    sources: list[Matrices],
    layers: LayerSpec,
    variable: Variable | None,
    group_rows: int | None,
    seed: int,
) -> list[_Matrix]:
    """A matrix for each dump, layer and group. All dumps' have equally many rows."""
    stored = [source.stored for source in sources]
    names: Sequence[str | None] = [None]
    if len(sources) > 1:
        dumps = [source.dump for source in sources]
        names, links = dump_names(dumps), shared_problems(dumps)
        owners = [
            link[each.problems(each.stored)] for each, link in zip(sources, links, strict=True)
        ]
        stored = [own[paired] for own, paired in zip(stored, paired_rows(owners), strict=True)]
    groups: dict[Any, Any] = {None: slice(None)}
    if variable is not None:
        groups = equal_groups(members(variable), sources[0].problems(stored[0]), group_rows, seed)
    matrices = []
    for source, name, own in zip(sources, names, stored, strict=True):
        chosen = {group: np.sort(own[positions]) for group, positions in groups.items()}
        for layer in source.layers(layers):
            for group, index in chosen.items():
                rows = source.rows(layer, index)
                matrices.append(_Matrix(source, name, layer, group, rows, source.distinct(rows)))
    return matrices


def _measure(
    matrices: list[_Matrix], shares: list[float], backend: Backend, method: str, seed: int
) -> list[_Measured]:
    streams = [matrix.rows for matrix in matrices]
    with progress(sum(map(len, streams)), "rows") as advance:
        found = measure(streams, shares, backend, method, seed, advance)
    measured = []
    for matrix, spectra in zip(matrices, found, strict=True):
        sinks = matrix.rows.sinks
        rest = None if sinks is None or sinks.all() else spectra[-1]
        measured.append(_Measured(matrix, spectra[0], rest))
    return measured


def _record(found: _Measured, shares: list[float], at: int) -> dict[str, Any]:
    matrix, whole, rest = found.matrix, found.whole, found.without_sinks
    place = {"dump": matrix.name, "layer": matrix.layer, "group": matrix.group}
    record: dict[str, Any] = {key: value for key, value in place.items() if value is not None}
    record |= {"pool": matrix.source.pool, "rows": whole.count, "eps": shares[at]}
    is_tokens, without = matrix.source.pool == "tokens", _measures(rest, at)
    for name, value in _measures(whole, at).items():
        record[name] = value
        if is_tokens:
            record[f"{name}_without_sinks"] = without[name]
    if is_tokens:
        record["sinks"] = whole.count - (rest.count if rest else 0)
    largest = max(whole.dimensions[at], found.main.dimensions[at])
    record["distinct_rows"] = matrix.distinct
    is_few = matrix.distinct <= max(matrix.rows.width, ROWS_PER_DIMENSION * largest)
    # Where many rows are all equal, more of them would change nothing.
    record["capped"] = is_few and (largest > 0 or whole.count <= matrix.rows.width)
    return record | {"exact": whole.exact and found.main.exact}


def _measures(spectrum: Spectrum | None, at: int) -> dict[str, Any]:
    if spectrum is None:
        return {"dim": None, "first_share": np.nan, "participation_ratio": np.nan}
    return {
        "dim": spectrum.dimensions[at],
        "first_share": float(spectrum.shares[0]) if spectrum.variance else np.nan,
        "participation_ratio": spectrum.participation_ratio,
    }


def _with_whole_numbers(table: pd.DataFrame) -> pd.DataFrame:
    """A missing dimension must not turn the others into floats."""
    if "dim_without_sinks" in table and table["dim_without_sinks"].isna().any():
        return table.astype({"dim_without_sinks": "Int64"})
    return table


def _changes(found: list[_Measured], backend: Backend, seed: int) -> pd.DataFrame:
    """For each row of the table, the difference from the first dump, with a 95% interval.

    The interval is the delta method's, over problems: a problem that raises d(eps) in both dumps
    adds nothing to it. It is 1 wider on each side, since d(eps) is a whole number.
    """
    first = found[0].matrix.source
    firsts = {(m.matrix.layer, m.matrix.group): m for m in found if m.matrix.source is first}
    layers = [layer for layer, _ in firsts]
    sources = list(dict.fromkeys(each.matrix.source for each in found))
    links = dict(
        zip(sources, shared_problems([each.dump for each in sources], warn=False), strict=True)
    )
    influences: dict[int, np.ndarray] = {}

    def influence(each: _Measured) -> np.ndarray:
        """(the first dump's problems, eps)."""
        if id(each) not in influences:
            source, rows = each.matrix.source, each.matrix.rows
            rows = rows.where(~rows.sinks) if rows.has_sinks else rows
            of_rows = influence_of_rows(rows, each.main, each.main.dimensions, backend, seed)
            influences[id(each)] = np.zeros((len(first.dump), of_rows.shape[1]))
            np.add.at(influences[id(each)], links[source][source.problems(rows.stored)], of_rows)
        return influences[id(each)]

    records: list[dict[str, Any]] = []
    with progress(len(found), "intervals") as advance:
        for each in found:
            matrix, partner = each.matrix, None
            if matrix.source is not first:
                layer = matching_layer(matrix.source.dump, matrix.layer, first.dump, layers)
                partner = firsts.get((layer, matrix.group)) if layer else None
            if partner is None:
                records += [{}] * len(each.main.dimensions)
            else:
                errors = np.linalg.norm(influence(each) - influence(partner), axis=0)
                records += _change_records(each, partner, errors)
            advance(1)
    columns = ["first_layer", "change", "change_low", "change_high"]
    return pd.DataFrame(records, columns=columns).astype(dict.fromkeys(columns[1:], "Int64"))


def _change_records(own: _Measured, first: _Measured, errors: np.ndarray) -> list[dict[str, Any]]:
    changes = np.subtract(own.main.dimensions, first.main.dimensions).tolist()
    margins = (1 + np.round(1.96 * errors)).astype(int).tolist()
    return [
        {
            "first_layer": first.matrix.layer,
            "change": change,
            "change_low": change - margin,
            "change_high": change + margin,
        }
        for change, margin in zip(changes, margins, strict=True)
    ]


def _findings(table: pd.DataFrame, width: int) -> list[str]:
    eps = table["eps"].iloc[0]
    part = table[table["eps"] == eps]
    column = "dim_without_sinks" if "dim_without_sinks" in table else "dim"
    name = f"d({eps:g})"
    findings = _comparisons(part, name) if "change" in table else []
    subjects = [key for key in ("dump", "group") if key in table]
    meaning = f"the number of principal components that hold {100 * eps:g}% of the variance"
    if subjects:
        spans = [
            f"{_span(own, column)} for {', '.join(key)}"
            for key, own in part.groupby(subjects, sort=False)
        ]
        main = f"At {part['rows'].iloc[0]:,} rows each, {name}, {meaning}, is {'; '.join(spans)}."
    else:
        rows = f"{part['rows'].iloc[0]:,} states of width {width:,}"
        main = f"Over {rows}, {name}, {meaning}, is {_span(part, column)}."
    findings.append(main)
    if column != "dim" and part["sinks"].any():
        findings.append(f"That is without the sinks. With them, {name} is {_span(part, 'dim')}.")
    return findings + _limits(table)


def _span(table: pd.DataFrame, column: str) -> str:
    """Constant layers have a sentence of their own."""
    return span_by_layer(table[table[column].fillna(0) > 0], column, "d") or "0"


def _comparisons(table: pd.DataFrame, name: str) -> list[str]:
    first, findings = table["dump"].iloc[0], []
    for dump, own in table[table["dump"] != first].groupby("dump", sort=False):
        own = own.dropna(subset="change")
        if own.empty:
            findings.append(f"{dump} and {first} have no layers at the same depth to compare.")
            continue
        largest = own.loc[own["change"].abs().idxmax()]
        unit = "layers and groups" if "group" in own else "layers"
        findings.append(
            f"On the same problems, {name} is higher in {dump} than in {first} at "
            f"{(own['change_low'] > 0).sum()} and lower at {(own['change_high'] < 0).sum()} of "
            f"{len(own)} {unit}, each by its own 95% interval. The largest change is "
            f"{largest['change']:+d} ({largest['change_low']:+d} to {largest['change_high']:+d}), "
            f"at layer {largest['layer']}."
        )
    return findings


def _limits(table: pd.DataFrame) -> list[str]:
    limits = []
    if len(constant := table.loc[table["dim"] == 0, "layer"].unique()):
        limits.append(f"Dimension 0 means that all rows are equal: layer {listing(constant)}.")
    capped = table[table["capped"] & (table["dim"] > 0)]
    if len(capped):
        rows, distinct = capped["rows"].iloc[0], capped["distinct_rows"].iloc[0]
        counted = f"{rows:,} rows" if distinct == rows else f"the {distinct:,} different rows"
        limits.append(
            f"The number of rows caps the result: {counted} span at most {distinct - 1:,} "
            f"dimensions, and d(eps) keeps rising until there are about {ROWS_PER_DIMENSION} rows "
            "for each. Compare it only at an equal number of rows."
        )
    if not table["exact"].all():
        limits.append("A sketch was used, so d(eps) is an upper bound.")
    return limits
