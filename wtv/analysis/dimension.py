"""The effective dimension of each layer, with and without its sinks."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from wtv.analysis.matrices import DEFAULT_ROLES, Matrices, open_matrices
from wtv.errors import WtvError, listing
from wtv.io.files import PathLike
from wtv.kernels.backend import Device, select_backend
from wtv.kernels.spectrum import Spectrum, check_eps, measure
from wtv.layers import LayerSpec
from wtv.progress import progress
from wtv.store.reader import Dump

log = logging.getLogger(__name__)

ROWS_PER_DIMENSION = 10  # with fewer, d(eps) is still rising with the number of rows


@dataclass(frozen=True)
class LayerSpectrum:
    layer: str
    group: str | None
    width: int
    whole: Spectrum
    without_sinks: Spectrum | None  # for token states, unless every one is a sink


@dataclass(frozen=True)
class Dimensions:
    pool: str | None
    eps: list[float]
    spectra: list[LayerSpectrum]

    @property
    def records(self) -> list[dict[str, Any]]:
        """One record for each layer, group and eps."""
        return [record for each in self.spectra for record in self._records(each)]

    def _records(self, each: LayerSpectrum) -> Iterator[dict[str, Any]]:
        whole, rest = each.whole, each.without_sinks
        for i, eps in enumerate(self.eps):
            record: dict[str, Any] = {"layer": each.layer}
            record |= {} if each.group is None else {"group": each.group}
            record |= {"pool": self.pool, "rows": whole.count, "eps": eps}
            without = _measures(rest, i)
            for name, value in _measures(whole, i).items():
                record[name] = value
                if self.pool == "tokens":
                    record[f"{name}_without_sinks"] = without[name]
            if self.pool == "tokens":
                record["sinks"] = whole.count - (rest.count if rest else 0)
            largest = max(record["dim"], without["dim"] or 0)
            record["capped"] = whole.count <= max(each.width, ROWS_PER_DIMENSION * largest)
            yield record | {"exact": whole.exact and (rest or whole).exact}


def _measures(spectrum: Spectrum | None, eps_index: int) -> dict[str, Any]:
    return {
        "dim": spectrum and spectrum.dimensions[eps_index],
        "first_share": float(spectrum.shares[0]) if spectrum and spectrum.variance else None,
        "participation_ratio": spectrum and spectrum.participation_ratio,
    }


def measure_dimensions(
    source: PathLike | Dump,
    *,
    layers: LayerSpec = "all",
    pool: str | None = None,
    roles: str = DEFAULT_ROLES,
    eps: Sequence[float] = (0.8,),
    by: str | None = None,
    labels: Sequence[PathLike] = (),
    group_rows: int | None = None,
    method: str = "auto",
    seed: int = 0,
    device: Device = "auto",
) -> Dimensions:
    """The options are those of `wtv dim`."""
    eps = list(dict.fromkeys(check_eps(eps)))
    if by is None and (labels or group_rows):
        raise WtvError("--labels and --group-rows serve --by. Name a column with --by COLUMN.")
    with open_matrices(source, pool, roles) as matrices:
        names = matrices.layers(layers)
        log.info(f"Using {matrices.describe(matrices.rows(names[0]))}.")
        groups = {None: None} if by is None else _groups(matrices, by, labels, group_rows, seed)
        jobs = [(n, name, matrices.rows(n, index)) for n in names for name, index in groups.items()]
        backend, streams = select_backend(device), [rows for _, _, rows in jobs]
        with progress(sum(map(len, streams)), "rows") as advance:
            found = measure(streams, eps, backend, method, seed, advance)
    spectra = []
    for (layer, group, rows), each in zip(jobs, found, strict=True):
        rest = None if rows.sinks is None or rows.sinks.all() else each[-1]
        spectra.append(LayerSpectrum(layer, group, rows.width, each[0], rest))
    result = Dimensions(matrices.pool, eps, spectra)
    _explain(result.records)
    return result


def _groups(
    matrices: Matrices, column: str, labels: Sequence[PathLike], size: int | None, seed: int
) -> dict[Any, Any]:
    """The stored rows of each group."""
    from wtv.labels.equal_groups import equal_groups, members  # pandas, which only --by needs
    from wtv.labels.load import load_labels

    groups = members(load_labels(matrices.dump, labels).variable(column))
    rows = matrices.rows(matrices.dump.layers[0])
    chosen = equal_groups(groups, matrices.problems(rows), size, seed)
    return {name: rows.stored[positions] for name, positions in chosen.items()}


def _explain(records: list[dict[str, Any]]) -> None:
    if constant := dict.fromkeys(record["layer"] for record in records if record["dim"] == 0):
        log.info(f"Dimension 0 means that all rows are equal: layer {listing(constant)}.")
    if capped := [record["rows"] for record in records if record["capped"]]:
        log.warning(
            f"The number of rows caps the result: {capped[0]:,} rows span at most "
            f"{capped[0] - 1:,} dimensions, and d(eps) keeps rising until there are about "
            f"{ROWS_PER_DIMENSION} rows for each. Compare it only at an equal number of rows."
        )
