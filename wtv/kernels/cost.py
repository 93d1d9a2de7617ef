"""Which method costs less. Costs are in the time of one flop of a large float32 product."""

from wtv.errors import WtvError
from wtv.kernels.backend import Backend
from wtv.kernels.rows import Rows

METHODS = ("auto", "exact", "randomized")
EIGEN = 35  # per cubed side: a symmetric eigenproblem in float64
THIN = 6  # per value and sketch column: two thin products, which run below the peak rate
TRIFLE = 2e10  # a tenth of a second on two cores: below it, being exact is free


def check_method(method: str) -> str:
    if method not in METHODS:
        raise WtvError(f"The method must be auto, exact or randomized, not {method!r}.")
    return method


def sketch_is_cheaper(rows: Rows, backend: Backend, size: int, steps: int) -> bool:
    """Whether 1 + `steps` passes with `size` columns beat the covariance or the Gram matrix."""
    values, side = len(rows) * rows.width, min(len(rows), rows.width)
    products = values * side
    if len(rows) < rows.width:  # the Gram matrix is float64
        products *= 2
    exact = products + EIGEN * side**3
    read = rows.dtype.itemsize * backend.flops_per_byte_read if backend.streams(rows) else 0
    sketch = (1 + steps) * values * (THIN * size + read) + EIGEN * (size * steps) ** 3
    return exact > max(sketch, TRIFLE)
