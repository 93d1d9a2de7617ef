"""`wtv dim`: the effective dimension of each layer, with and without its sinks."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any

import numpy as np
import pandas as pd

from wtv.analysis.matrices import Matrices, open_matrices
from wtv.analysis.pairing import dump_names, matching_layer, paired_rows, shared_problems
from wtv.analysis.result import Outputs, Result
from wtv.analysis.states import DumpLike, one_or_several
from wtv.analysis.wording import span_by_layer
from wtv.errors import WtvError, listing
from wtv.figures.colours import SEQUENTIAL, class_colours, colour
from wtv.figures.sites import by_site, titled
from wtv.figures.style import Figure, layer_ticks, marker, new_figure, short, styled
from wtv.io.files import PathLike
from wtv.kernels.backend import Backend
from wtv.kernels.device import select_backend
from wtv.kernels.rows import Rows
from wtv.kernels.spectrum import Spectrum, check_eps, influence_of_rows, measure
from wtv.keywords import public
from wtv.labels.equal_groups import equal_groups, members
from wtv.labels.families import joint_families
from wtv.labels.load import LabelSource, load_labels
from wtv.labels.variables import Variable
from wtv.layers import LayerSpec
from wtv.messages import log
from wtv.options import DEFAULT_ROLES, Device, PoolName, Range, SvdMethod
from wtv.progress import progress

ROWS_PER_DIMENSION = 10  # with fewer, d(eps) is still rising with the number of rows
HEADINGS = {
    "first_share": "pc1_share",
    "first_share_without_sinks": "pc1_no_sinks",
    "participation_ratio": "participation",
    "participation_ratio_without_sinks": "part_no_sinks",
}


FLOOR = 1e-7  # of the variance; below it a spectrum shows only rounding


@dataclass(frozen=True, repr=False, eq=False)
class Dimensions(Result):
    """`table` has one row for each dump, layer, group and eps."""

    spectra: list[np.ndarray]  # for each row: the components' shares of the variance, without sinks
    groups: Variable | None  # the column of --by

    def summary(self) -> pd.DataFrame:
        """The table with shorter headings, and without its uninformative columns."""
        table = self.table.assign(eps=self.table["eps"].map(str))  # in all its digits
        is_idle = {
            "pool": table["pool"].isna().all(),
            "distinct_rows": (table["distinct_rows"] == table["rows"]).all(),
            "capped": not table["capped"].any(),
            "exact": table["exact"].all(),
        }
        hidden = [name for name, idle in is_idle.items() if idle]
        return table.drop(columns=hidden).rename(columns=HEADINGS)

    def figure(self) -> Figure:
        return dimension_figure(self.table, self.spectra, self.groups)


def findings_of(table: pd.DataFrame, widths: Sequence[int]) -> list[str]:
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
        width = " to ".join(dict.fromkeys(f"{each:,}" for each in (min(widths), max(widths))))
        rows = f"{part['rows'].iloc[0]:,} states of width {width}"
        main = f"Over {rows}, {name}, {meaning}, is {_span(part, column)}."
    findings.append(main)
    if column != "dim" and part["sinks"].any():
        findings.append(
            "That is without the sinks, a few tokens whose states are far larger than the rest. "
            f"With them, {name} is {_span(part, 'dim')}."
        )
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
            f"dimensions, and it keeps rising until there are about {ROWS_PER_DIMENSION} rows "
            "for each. Compare it only at an equal number of rows."
        )
    if not table["exact"].all():
        limits.append("A fast approximation was used, so the true dimension may be a little lower.")
    return limits


@dataclass(frozen=True, eq=False)
class _Side:
    """One dump or .npy file, and its stored rows in use. All sides have equally many."""

    source: Matrices
    stored: np.ndarray
    name: str | None = None  # where there are several
    links: np.ndarray | None = None  # then, for each of its problems, that of the first dump


@dataclass(frozen=True)
class _Matrix:
    """The rows of one spectrum: a layer of a dump, or one group's part of it."""

    side: _Side
    layer: str
    group: str | None
    rows: Rows
    distinct: int


@dataclass(frozen=True, eq=False)
class _Measured:
    matrix: _Matrix
    whole: Spectrum
    without_sinks: Spectrum | None  # for token states, unless every one is a sink

    @property
    def main(self) -> Spectrum:
        return self.without_sinks or self.whole


@public
def dim(
    dump: DumpLike | Sequence[DumpLike],
    *,
    eps: float | Sequence[float] = (0.8,),
    layers: LayerSpec = "all",
    by: str | None = None,
    labels: LabelSource | Sequence[LabelSource] = (),
    group_rows: Annotated[int, Range(2)] | None = None,
    plot: PathLike | None = None,
    pool: PoolName | None = None,
    roles: str | Sequence[str] = DEFAULT_ROLES,
    method: SvdMethod = "auto",
    seed: int = 0,
    device: Device | Backend = "auto",
    overwrite: bool = False,
) -> Dimensions:
    """Measure the effective dimension of each layer.

    d(eps) is the least number of principal components that hold the share eps of the variance.
    Beside it stand the first component's share and the participation ratio.

    Args:
        dump: A dump or a .npy matrix. Of several dumps, each is compared with the first, on equally
            many rows of the problems that all share.
        eps (SHARES): Shares of the variance, such as 0.8,0.95.
        by (COLUMN): Compare the groups of this column, at equal size.
        group_rows: The rows of each group. Default: those of the smallest that has 20 problems.
        pool (POOL): The states to take. Default: tokens where the dump has them, else mean.
        method: How to decompose the matrix. auto chooses by cost.
    """
    outputs, backend = Outputs(plot, overwrite=overwrite), select_backend(device)
    shares = list(dict.fromkeys(check_eps(np.atleast_1d(eps).tolist())))
    has_labels = not isinstance(labels, list | tuple) or len(labels) > 0
    if by is None and (has_labels or group_rows):
        raise WtvError("--labels and --group-rows serve --by. Name a column with --by COLUMN.")
    with ExitStack() as stack:
        sources: list[Matrices] = []
        for each in one_or_several(dump):
            chosen = sources[0].pool if sources else pool
            sources.append(stack.enter_context(open_matrices(each, chosen, roles)))
        log.info(f"Using {sources[0].describe()}.")
        known = load_labels(sources[0].dump, labels) if by else None
        variable, notes = (known.variable(by), known.notes) if known and by else (None, [])
        matrices = _matrices(_sides(sources), layers, variable, group_rows, seed)
        found = _measure(matrices, shares, backend, method, seed)
        records = [_record(each, shares, at) for each in found for at in range(len(shares))]
        table = _with_whole_numbers(pd.DataFrame(records))
        if len(sources) > 1:
            table = table.join(_changes(found, backend, seed))
    spectra = [each.main.shares for each in found for _ in shares]
    findings = [*findings_of(table, [each.rows.width for each in matrices]), *notes]
    result = Dimensions(table, findings, spectra, variable)
    outputs.save(table, result.figure)
    return result


def _sides(sources: list[Matrices]) -> list[_Side]:
    if len(sources) == 1:
        return [_Side(sources[0], sources[0].stored)]
    dumps = [source.dump for source in sources]
    links = shared_problems(dumps)
    problem_of_row = [
        link[source.problems(source.stored)] for source, link in zip(sources, links, strict=True)
    ]
    each = zip(sources, paired_rows(problem_of_row), dump_names(dumps), links, strict=True)
    return [_Side(source, source.stored[rows], name, link) for source, rows, name, link in each]


def _matrices(
    sides: list[_Side],
    layers: LayerSpec,
    variable: Variable | None,
    group_rows: int | None,
    seed: int,
) -> list[_Matrix]:
    """A matrix for each side, layer and group."""
    groups: dict[Any, Any] = {None: slice(None)}
    if variable is not None:
        problem_of_row = sides[0].source.problems(sides[0].stored)
        groups = equal_groups(members(variable), problem_of_row, group_rows, seed)
    matrices = []
    for side in sides:
        chosen = {group: np.sort(side.stored[positions]) for group, positions in groups.items()}
        for layer in side.source.layers(layers):
            for group, index in chosen.items():
                rows = side.source.rows(layer, index)
                matrices.append(_Matrix(side, layer, group, rows, side.source.distinct(rows)))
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
    place = {"dump": matrix.side.name, "layer": matrix.layer, "group": matrix.group}
    record: dict[str, Any] = {key: value for key, value in place.items() if value is not None}
    record |= {"pool": matrix.side.source.pool, "rows": whole.count, "eps": shares[at]}
    is_tokens, without = matrix.side.source.pool == "tokens", _measures(rest, at)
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
    """Return each row's difference from the first dump, with a 95% interval.

    The interval is the delta method's, over families: a problem that raises d(eps) in both dumps
    adds nothing to it. It is 1 wider on each side, since d(eps) is a whole number.
    """
    firsts = [each for each in found if each.matrix.side is found[0].matrix.side]
    dumps = dict.fromkeys(each.matrix.side.source.dump for each in found)
    family = joint_families([dump.problem_set for dump in dumps])[0]
    influence = cache(lambda each: _influence(each, family, backend, seed))
    records: list[tuple[Any, ...]] = []
    with progress(len(found), "intervals") as advance:
        for each in found:
            if partner := _partner(each, firsts):
                changes = np.subtract(each.main.dimensions, partner.main.dimensions)
                errors = np.linalg.norm(influence(each) - influence(partner), axis=0)
                for change, margin in zip(changes, 1 + np.round(1.96 * errors), strict=True):
                    records.append((partner.matrix.layer, change, change - margin, change + margin))
            else:
                records += [(None, None, None, None)] * len(each.main.dimensions)
            advance(1)
    columns = ["first_layer", "change", "change_low", "change_high"]
    return pd.DataFrame(records, columns=columns).astype(dict.fromkeys(columns[1:], "Int64"))


def _partner(found: _Measured, firsts: list[_Measured]) -> _Measured | None:
    """The first dump's spectrum of the same group, at the same depth."""
    if found in firsts:
        return None
    own = found.matrix
    by_layer = {each.matrix.layer: each for each in firsts if each.matrix.group == own.group}
    first_dump = firsts[0].matrix.side.source.dump
    layer = matching_layer(own.side.source.dump, own.layer, first_dump, list(by_layer))
    return by_layer[layer] if layer else None


def _influence(found: _Measured, family: np.ndarray, backend: Backend, seed: int) -> np.ndarray:
    """(families, eps): by how much each raises d(eps). `family` is of the first dump's problems."""
    side, rows = found.matrix.side, found.matrix.rows
    if rows.has_sinks:
        rows = rows.where(~rows.sinks)
    of_rows = influence_of_rows(rows, found.main, found.main.dimensions, backend, seed)
    problems = np.asarray(side.links)[side.source.problems(rows.stored)]
    of_families = np.zeros((family.max() + 1, of_rows.shape[1]))
    np.add.at(of_families, family[problems], of_rows)
    return of_families


@styled
def dimension_figure(
    table: pd.DataFrame, spectra: Sequence[np.ndarray], groups: Variable | None
) -> Figure:
    """d(eps) by layer, where there are several, beside the `spectra` of the table's rows."""
    table = table.assign(spectrum=pd.Series(spectra, dtype=object))
    if "dump" in table:  # each dump is drawn at the first one's layers
        is_first = table["dump"] == table["dump"].iloc[0]
        table["layer"] = table["first_layer"].where(~is_first, table["layer"])
        table = table.dropna(subset="layer")
    subjects = [column for column in ("dump", "group") if column in table]
    if subjects:  # one curve for each is all that can be read
        table = table[table["eps"] == table["eps"].iloc[0]]
        table = table.assign(subject=table[subjects].agg(", ".join, axis=1))
    inks = _inks(table, groups)
    sites, columns = by_site(table), 2 if table["layer"].nunique() > 1 else 1
    figure, panels = new_figure(len(sites), columns, size=(5.2, 3.6))
    for number, (site, rows) in enumerate(sites.items()):
        own = panels[number * columns : (number + 1) * columns]
        if columns == 2:
            _curves(own[0], rows, inks)
            own[0].set_title(site)
        _spectra(own[-1], rows, inks, site)
    pool, counted = table["pool"].iloc[0], f"{table['rows'].iloc[0]:,} rows"
    figure.suptitle(f"pool {pool}, {counted}" if pd.notna(pool) else counted)
    return figure


def _inks(table: pd.DataFrame, groups: Variable | None) -> dict[str, str]:
    """The colour of each dump or group. A class has the one that it has in every picture."""
    if "subject" not in table:
        return {}
    if groups is not None and groups.classes is not None and "dump" not in table:
        return class_colours(groups)
    return {name: colour(index) for index, name in enumerate(table["subject"].unique())}


def _curves(axes: Any, rows: pd.DataFrame, inks: dict[str, str]) -> None:
    layers, shares = rows["layer"].unique().tolist(), rows["eps"].unique()
    label = f"d({shares[0]:g})" if len(shares) == 1 else "d(eps)"
    kinds = {"dim": ""}
    if "dim_without_sinks" in rows and inks:
        kinds, label = {"dim_without_sinks": ""}, f"{label} without sinks"
    elif "dim_without_sinks" in rows:
        kinds = {"dim": "with sinks", "dim_without_sinks": "without sinks"}
    lines: dict[str, Any] = {}
    for key, part in rows.groupby("subject" if inks else "eps", sort=False):
        name = str(key) if inks else f"d({key:g})"
        for column, kind in kinds.items():
            x, y = part["layer"].map(layers.index), part[column].to_numpy(float, na_value=np.nan)
            ink = inks.get(name, colour(len(lines)))
            (lines[f"{name} {kind}"],) = axes.plot(x, y, color=ink, marker=marker(len(lines)))
    if len(lines) > 1 and not inks:  # the spectra beside it have the legend of dumps and groups
        axes.legend(lines.values(), map(short, lines))
    layer_ticks(axes.xaxis, layers, most=8)
    axes.set(xlabel="layer", ylabel=label, ylim=(0, 1.05 * axes.get_ylim()[1]))
    axes.grid(axis="y", alpha=0.25)
    axes.locator_params(axis="y", integer=True)


def _spectra(axes: Any, rows: pd.DataFrame, inks: dict[str, str], site: str) -> None:
    """Draw each layer's spectrum, or that of each dump or group at the middle layer."""
    import matplotlib as mpl

    layers, title = rows["layer"].unique().tolist(), "spectrum"
    if inks:
        layer = layers[len(layers) // 2]
        shown, title = rows[rows["layer"] == layer], f"spectrum of layer {layer}"
        lines = [_line(axes, row.spectrum, inks[row.subject]) for row in shown.itertuples()]
        axes.legend(lines, map(short, shown["subject"]))
    else:
        scale = mpl.cm.ScalarMappable(mpl.colors.Normalize(0, max(len(layers) - 1, 1)), SEQUENTIAL)
        for number, shares in enumerate(rows.drop_duplicates("layer")["spectrum"]):
            _line(axes, shares, scale.to_rgba(np.array(number)))
        if len(layers) > 1:
            layer_ticks(axes.figure.colorbar(scale, ax=axes, label="layer").ax.yaxis, layers)
    if "dim_without_sinks" in rows:
        title += " without sinks"
    axes.set_title(titled(title, site))
    axes.set(xscale="log", yscale="log", xlabel="component", ylabel="share of the variance")


def _line(axes: Any, shares: np.ndarray, ink: Any) -> Any:
    shares = shares[shares > FLOOR]
    dot = "o" if len(shares) == 1 else ""
    return axes.plot(np.arange(len(shares)) + 1, shares, color=ink, linewidth=1, marker=dot)[0]
