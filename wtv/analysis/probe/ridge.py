"""Ridge regression that chooses its own penalty, and each row's prediction from other folds.

Scaling, weights and penalty all come from the other folds. A small probe factors each fold's
matrix. A large one iterates by the method of Lanczos, so that one pass over the features serves
every fold, penalty, shuffle and target.

Ridge solves (K + penalty) a = y, where K holds the products of the training rows. The vectors
y, Ky, KKy, ... span the same space whatever the penalty, so one run of products with K serves all
penalties, and large penalties converge first. The iteration never forms or factors K. The
outputs of one fit, such as its classes, share K. So they share one space too (block Lanczos), in
which K's large eigenvalues are found once and not by each output.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np
from scipy import sparse

from wtv.analysis.probe.features import Features
from wtv.kernels.backend import CPU, Backend
from wtv.kernels.rows import Array

PENALTIES = 10.0 ** np.arange(-4, 4.1, 0.5)  # times the mean eigenvalue

FIRST_ROOM = 24  # steps; the room doubles when it is used up
EXHAUSTED = 1e-6  # a new direction this much shorter than the product is only rounding

Split = Callable[[np.ndarray, np.ndarray], tuple[Any, Any]]

FALLING = PENALTIES[::-1]
PARTS = 5  # of the folds, for the choice of the penalty
TOLERANCE = 3e-3  # of the residual
# A penalty that is plainly worse than the best, by this share of the variance, is never chosen.
# It only tells when to stop, and a rough solution does for that.
ROUGH_TOLERANCE, PLAINLY_WORSE = 0.1, 0.02
NO_GAIN = 1e-3  # of the targets' variance
# A signal along small components shows only after the large ones have raised the error. So a
# search goes on until the probe plainly overfits, by either of these two signs.
OVERFITTED = 0.55  # its error on its own rows is under this share of that on others
RISEN = 0.15  # its error is above the least so far by this share of the variance
SHUFFLED_STOP = 100.0  # shuffled labels have no such signal, and may stop from this penalty on
USUAL_STEPS = 100  # where factoring costs less than this many steps, it is preferred
MOST_BYTES = 1 << 30  # of one search's vectors


def ridge_predictions(
    train: Any,
    targets: np.ndarray,
    groups: np.ndarray,
    test: Any,
    backend: Backend = CPU,
    penalties: np.ndarray = PENALTIES,
) -> np.ndarray:
    """Fit `targets` (n, tasks, outputs) from `train` (n, width); predict (m, tasks, outputs).

    The features are dense or sparse. Each task takes the penalty with the least error when each
    of the `groups` (n,) is left out in turn, which has a closed form. The predictions lack the
    intercept: add the targets' mean.
    """
    xp = backend.xp
    basis, values, projected = _spectrum(train, test, backend)
    flat = backend.asarray((targets - targets.mean(axis=0)).reshape(len(targets), -1))
    if not len(values):
        return np.zeros((test.shape[0], *targets.shape[1:]))
    loads = basis.T @ flat
    alphas = backend.asarray(penalties) * values.mean()
    kept = values / (values + alphas[:, None])  # (penalties, rank)
    fits = basis @ (kept.T[:, :, None] * loads[:, None]).reshape(len(values), -1)  # one product
    residuals = flat - fits.reshape(len(flat), len(kept), -1).transpose(1, 0, 2)
    errors = _left_out_errors(backend, basis, kept, residuals, groups)
    best = errors.reshape(len(alphas), *targets.shape[1:]).sum(axis=2).argmin(axis=0)
    chosen = xp.repeat(alphas[best], targets.shape[2])
    predictions = projected @ (loads / (values[:, None] + chosen))
    return backend.to_host(predictions).reshape(-1, *targets.shape[1:])


def _spectrum(train: Any, test: Any, backend: Backend) -> tuple[Array, Array, Array]:
    """Eigenvectors (n, rank) and eigenvalues of the centred Gram matrix, and the test rows'
    products with the training rows in that basis (m, rank). The smaller side is decomposed.
    """
    if sparse.issparse(train) and train.shape[1] > train.shape[0]:
        gram, cross = (backend.asarray((side @ train.T).toarray()) for side in (train, test))
        means = gram.mean(axis=0)
        gram, cross = (k - means - k.mean(axis=1)[:, None] + means.mean() for k in (gram, cross))
        values, basis = _eigen(backend, gram)
        return basis, values, cross @ basis
    train, test = (
        backend.asarray(side.toarray() if sparse.issparse(side) else side, np.float64)
        for side in (train, test)
    )
    train, test = train - train.mean(axis=0), test - train.mean(axis=0)
    if train.shape[1] > train.shape[0]:
        values, basis = _eigen(backend, train @ train.T)
        return basis, values, test @ train.T @ basis
    values, axes = _eigen(backend, train.T @ train)
    return train @ (axes / values**0.5), values, test @ (axes * values**0.5)


def _eigen(backend: Backend, square: Array) -> tuple[Array, Array]:
    values, vectors = backend.xp.linalg.eigh(square)
    real = values > 1e-10 * max(float(values[-1]), 1e-10)
    return values[real], vectors[:, real]


def _left_out_errors(
    backend: Backend, basis: Array, kept: Array, residuals: Array, groups: np.ndarray
) -> Array:
    """(penalties, columns): squared errors on each group of a fit to all the others.

    With H the hat matrix, a group's left-out residuals are (I - H[group, group])⁻¹ times its
    ordinary ones. Groups of one size are solved together.
    """
    xp, n = backend.xp, len(groups)
    _, codes, counts = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.argsort(codes, kind="stable")
    errors = xp.zeros((len(kept), residuals.shape[2]))
    for size in np.unique(counts).tolist():
        rows = backend.asarray(order[counts[codes[order]] == size].reshape(-1, size))
        part = basis[rows]  # (groups, size, rank)
        if size == 1:
            free = 1 - 1 / n - kept @ (part[:, 0] ** 2).T
            errors += ((residuals[:, rows[:, 0]] / free[:, :, None]) ** 2).sum(axis=1)
            continue
        for index, share in enumerate(kept):
            hat = (part * share) @ part.transpose(0, 2, 1) + 1 / n
            left_out = xp.linalg.solve(xp.eye(size) - hat, residuals[index][rows])
            errors[index] += (left_out**2).sum(axis=(0, 1))
    return errors


class Lanczos:
    """Block Lanczos for many fits side by side. A step's vectors are (fits, outputs, n)."""

    def __init__(
        self, targets: np.ndarray, training: np.ndarray, penalties: np.ndarray, backend: Backend
    ) -> None:
        """`targets` is (outputs, n), `training` (fits, n) flags, `penalties` (fits, penalties)."""
        self.backend, self.steps = backend, 0
        self._training = backend.asarray(training[:, None], np.float32)
        self._shares = self._training / self._training.sum(axis=2, keepdims=True)
        self._penalties = penalties
        start = self._centred(backend.asarray(targets[None], np.float32)) * self._training
        self.vector, lengths = self._orthonormal(start, np.linalg.norm(targets))
        # On a fit's training rows this holds each step's vectors, and on the others their product.
        fits, outputs, n = start.shape
        self._kept = backend.xp.empty((fits, FIRST_ROOM * outputs, n), np.float32)
        # The block tridiagonal matrix plus each penalty, and the right side, under Gaussian
        # elimination. Each entry is (fits, penalties or 1, outputs, outputs).
        self._couplings: list[np.ndarray] = []
        self._inverse_pivots: list[np.ndarray] = []
        self._sides = [lengths[:, None].repeat(penalties.shape[1], axis=1)]

    def _centred(self, vectors: Array) -> Array:
        return vectors - vectors @ self._shares.transpose(0, 2, 1)

    def _orthonormal(self, vectors: Array, scale: Any) -> tuple[Array, np.ndarray]:
        """Return a basis and `lengths`, so that `vectors` is `lengths @ basis`.

        A direction that is only rounding beside `scale` becomes a zero vector.
        """
        wide = vectors.astype(np.float64)
        squares, turns = np.linalg.eigh(self.backend.to_host(wide @ wide.transpose(0, 2, 1)))
        lengths = np.sqrt(squares.clip(min=0))[:, None]
        is_real = lengths > EXHAUSTED * scale
        inverse = (turns / np.where(is_real, lengths, np.inf)).transpose(0, 2, 1)
        basis = (self.backend.asarray(inverse) @ wide).astype(np.float32)
        return basis, turns * lengths * is_real

    def advance(self, product: Array) -> None:
        """Take one step, given the products of all n rows with the features' sum by `vector`."""
        product, outputs = self._centred(product), product.shape[1]
        fresh = product * self._training
        self._keep(product - fresh + self.vector)
        diagonal = self.backend.to_host(fresh @ self.vector.transpose(0, 2, 1))
        # The last two steps hold all but rounding. Taking off the others too keeps the large
        # eigenvalues from being found again, which would double the number of steps.
        for first in (max(self.steps - 2, 0), 0):
            known = self._kept[:, first * outputs : self.steps * outputs]
            fresh -= (fresh @ known.transpose(0, 2, 1)) @ known
            fresh *= self._training
        scale = np.abs(diagonal).max(axis=(1, 2), keepdims=True)
        self.vector, coupling = self._orthonormal(self._centred(fresh) * self._training, scale)
        self._eliminate(diagonal[:, None], coupling[:, None])

    def _keep(self, vectors: Array) -> None:
        xp, outputs = self.backend.xp, vectors.shape[1]
        if self.steps * outputs == self._kept.shape[1]:
            self._kept = xp.concatenate([self._kept, xp.empty_like(self._kept)], axis=1)
        self._kept[:, self.steps * outputs : (self.steps + 1) * outputs] = vectors
        self.steps += 1

    def _eliminate(self, diagonal: np.ndarray, coupling: np.ndarray) -> None:
        pivot = diagonal + self._penalties[:, :, None, None] * np.eye(diagonal.shape[2])
        if self._couplings:
            before = self._couplings[-1]
            pivot -= before.swapaxes(2, 3) @ self._inverse_pivots[-1] @ before
        self._couplings.append(coupling)
        self._inverse_pivots.append(np.linalg.inv(pivot))
        self._sides.append(-self._sides[-1] @ self._inverse_pivots[-1] @ coupling)

    def has_converged(self, penalty: int, tolerance: float) -> bool:
        """Whether every fit's residual is within this share of its targets' length."""
        first, last = (np.linalg.norm(self._sides[at][:, penalty], axis=(1, 2)) for at in (0, -1))
        return bool((last <= tolerance * first).all())

    def solution(self, penalty: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the predictions (fits, outputs, n) and each fit's squared error on its own rows.

        The predictions lack the intercept. Only those of a fit's held-out rows have a meaning.
        """
        blocks = [np.zeros_like(self._sides[0][:, 0])]
        for step in reversed(range(self.steps)):
            later = blocks[-1] @ self._couplings[step][:, 0].swapaxes(1, 2)
            pivot = self._inverse_pivots[step][:, penalty]
            blocks.append((self._sides[step][:, penalty] - later) @ pivot)
        weights = np.concatenate(blocks[:0:-1], axis=2)  # of the kept vectors
        predictions = self.backend.asarray(weights, np.float32) @ self._kept[:, : weights.shape[2]]
        errors = (weights**2).sum(axis=(1, 2)) * self._penalties[:, penalty] ** 2
        return self.backend.to_host(predictions), errors


@dataclass(frozen=True)
class Design:
    """What one probe predicts, and how its m rows are held out."""

    rows: np.ndarray  # (m,) of the features
    folds: np.ndarray  # (m,) from 0
    groups: np.ndarray  # (m,) rows of one group share a fold
    targets: np.ndarray  # (m, tasks, outputs): the labels, then their shuffles
    # Further rows of the features, which no fit trains on and every fold's fit predicts.
    others: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    @property
    def asked(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the fold of each prediction: the m rows, then `others` fold by fold."""
        folds = np.unique(self.folds)
        rows = np.r_[self.rows, np.tile(self.others, len(folds))]
        return rows, np.r_[self.folds, folds.repeat(len(self.others))]


def by_factoring(split: Split, design: Design, backend: Backend) -> np.ndarray:
    """(asked, tasks, outputs): the design's predictions, without the intercept."""
    rows, folds = design.asked
    predictions = np.empty((len(rows), *design.targets.shape[1:]))
    for fold in np.unique(folds):
        train, test = design.folds != fold, folds == fold
        seen, unseen = split(design.rows[train], rows[test])
        targets, groups = design.targets[train], design.groups[train]
        predictions[test] = ridge_predictions(seen, targets, groups, unseen, backend)
    return predictions


def held_out_predictions(
    features: Features, designs: Sequence[Design], backend: Backend
) -> list[np.ndarray]:
    """For each design, (asked, tasks, outputs): its predictions, without the intercept."""
    steps = [affordable_steps(features, design) for design in designs]
    iterated = by_iterating(features, designs, [n if n >= USUAL_STEPS else 0 for n in steps])
    return [
        by_factoring(features.split, design, backend) if found is None else found
        for design, found in zip(designs, iterated, strict=True)
    ]


def by_iterating(
    features: Features, designs: Sequence[Design], most_steps: Sequence[int]
) -> list[np.ndarray | None]:
    """Each design's predictions, or None if its steps did not suffice."""
    searches: list[list[Search]] = [[] for _ in designs]
    for own, design, steps in zip(searches, designs, most_steps, strict=True):
        if steps:
            fits = Fits(features, design)
            own += [Search(fits, task, steps) for task in range(design.targets.shape[1])]
    _iterate(features, [search for own in searches for search in own])
    return [
        np.stack([search.result() for search in own], axis=1)
        if own and all(search.has_ended for search in own)
        else None
        for own in searches
    ]


def affordable_steps(features: Features, design: Design) -> int:
    """How many steps take as long as factoring would, and fit in memory."""
    folds = len(np.unique(design.folds))
    if folds < PARTS - 1:  # two folds held out would leave too little to train on
        return 0
    side = min(len(design.rows) * (folds - 1) // folds, features.shape[1])
    vectors = (folds + PARTS * (PARTS - 1) // 2) * design.targets.shape[2]
    # In flops of a float32 product. Reading the features costs as much as 60 vectors do.
    factoring = 30 * folds * side**3
    step = 4 * features.entries * (vectors + 60)
    return min(factoring // max(step, 1), MOST_BYTES // (4 * vectors * features.shape[0]))


class Fits:
    """The fits of one design: one without each fold, then one without each pair of parts.

    A part is a fold, or several where there are over five. The fit without the parts a and b is
    tested on b to choose a's penalty, and on a to choose b's.
    """

    def __init__(self, features: Features, design: Design) -> None:
        self.design, self.backend = design, features.backend
        names, self.folds = np.unique(design.folds, return_inverse=True)
        self.parts = self.folds % PARTS
        self.asked_rows, asked_folds = design.asked
        self.asked_fits = np.searchsorted(names, asked_folds)
        pairs = list(combinations(range(self.parts.max() + 1), 2))
        flags = [self.folds != fold for fold in range(len(names))]
        flags += [~np.isin(self.parts, pair) for pair in pairs]
        self.training = np.zeros((len(flags), features.shape[0]), bool)
        self.training[:, design.rows] = flags
        # (fits, parts, m): the rows on which each fit is tested to choose each part's penalty.
        self.tested = np.zeros((len(flags), self.parts.max() + 1, len(design.rows)), bool)
        for fit, (a, b) in enumerate(pairs, len(names)):
            self.tested[fit, a], self.tested[fit, b] = self.parts == b, self.parts == a
        scaling = features.scaling(self.training)
        self.row_scales = self.backend.asarray(scaling.rows[:, None], np.float32)
        self.column_weights = self.backend.asarray(scaling.columns[:, None] ** 2, np.float32)
        # Penalties are multiples of the mean eigenvalue of a fit without one fold.
        size = len(design.rows) * (len(names) - 1) / len(names)
        ranks = np.count_nonzero(scaling.columns, axis=1).clip(1, size - 1)
        mean_eigenvalues = np.maximum(size * scaling.variance / ranks, 1e-6)
        self.penalties = mean_eigenvalues[:, None] * FALLING


class Search:
    """One task's way down the penalties, until a smaller one gains nothing for any part."""

    def __init__(self, fits: Fits, task: int, most_steps: int) -> None:
        self.fits, self.most_steps = fits, most_steps
        self._is_shuffled = task > 0
        targets = fits.design.targets[:, task]
        everywhere = np.zeros((targets.shape[1], fits.training.shape[1]))
        everywhere[:, fits.design.rows] = targets.T
        intercepts = fits.training @ everywhere.T / fits.training.sum(axis=1, keepdims=True)
        # (fits, outputs, n): what a flawless fit would predict.
        self._ideal = (everywhere - intercepts[:, :, None]).astype(np.float32)
        others = (targets[fits.parts != part] for part in range(fits.parts.max() + 1))
        self._variances = np.array([max(each.var(axis=0).sum(), 1e-12) for each in others])
        self.lanczos = Lanczos(everywhere, fits.training, fits.penalties, fits.backend)
        self._predictions: list[np.ndarray] = []  # for each penalty so far: (asked, outputs)
        # For each part: its errors so far on the other parts, as shares of their variance.
        self._errors: list[list[float]] = [[] for _ in range(fits.parts.max() + 1)]
        # A part that has settled looks no further, or the others' labels would move its choice.
        self._unsettled = set(range(len(self._errors)))
        self._needs_precision = 0  # the last penalty for which a rough solution did not suffice

    @property
    def has_ended(self) -> bool:
        return not self._unsettled

    @property
    def goes_on(self) -> bool:
        return not self.has_ended and self.lanczos.steps < self.most_steps

    def advance(self, product: Array) -> None:
        self.lanczos.advance(product)
        while not self.has_ended:
            penalty = len(self._predictions)
            is_fine = self.lanczos.has_converged(penalty, TOLERANCE)
            if not is_fine and not self._may_be_rough(penalty):
                return
            everywhere, on_own_rows = self.lanczos.solution(penalty)
            errors = self._errors_of(everywhere, on_own_rows)
            rises = (own[0] - min(self._errors[part]) for part, own in errors.items())
            if not is_fine and min(rises) < PLAINLY_WORSE:
                self._needs_precision = penalty
                return
            self._predictions.append(everywhere[self.fits.asked_fits, :, self.fits.asked_rows])
            for part, (held_out, own) in errors.items():
                self._errors[part].append(held_out)
                if self._may_stop(self._errors[part], own, is_fine):
                    self._unsettled.remove(part)

    def _may_be_rough(self, penalty: int) -> bool:
        is_new = penalty > self._needs_precision
        return is_new and self.lanczos.has_converged(penalty, ROUGH_TOLERANCE)

    def _errors_of(
        self, predictions: np.ndarray, on_own_rows: np.ndarray
    ) -> dict[int, tuple[float, float]]:
        """Return each unsettled part's held-out and training error, as shares of the variance."""
        fits, misses = self.fits, predictions - self._ideal
        squares = np.einsum("fon,fon->fn", misses, misses)[:, fits.design.rows]
        on_own_rows = on_own_rows / fits.training.sum(axis=1)
        errors = {}
        for part in sorted(self._unsettled):
            tested, variance = fits.tested[:, part], self._variances[part]
            held_out = squares[tested].mean(dtype=np.float64)
            errors[part] = held_out / variance, on_own_rows[tested.any(axis=1)].mean() / variance
        return errors

    def _may_stop(self, errors: list[float], training_error: float, is_fine: bool) -> bool:
        if len(errors) == len(FALLING) or errors[-1] < NO_GAIN:
            return True
        if len(errors) < 2 or errors[-1] < errors[-2] - NO_GAIN:
            return False
        if self._is_shuffled:
            return FALLING[len(errors) - 1] <= SHUFFLED_STOP
        has_risen = is_fine and errors[-1] > min(errors) + RISEN  # a rough solution overshoots
        return has_risen or training_error < OVERFITTED * errors[-1]

    def result(self) -> np.ndarray:
        """(asked, outputs): each prediction under the penalty that its part chose."""
        best = np.array([np.argmin(errors) for errors in self._errors])
        chosen = best[self.fits.asked_fits % PARTS]
        return np.stack(self._predictions)[chosen, np.arange(len(chosen))]


def _iterate(features: Features, searches: list[Search]) -> None:
    """Advance all searches together: two products with the features make a step of each."""
    xp = features.backend.xp

    def times(stacks: list[Array], matrix: Array) -> list[Array]:
        flat = [stack.reshape(-1, stack.shape[2]) for stack in stacks]
        product = xp.ascontiguousarray(xp.concatenate(flat) @ matrix)
        parts = xp.split(product, np.cumsum([len(each) for each in flat])[:-1].tolist())
        return [p.reshape(*s.shape[:2], -1) for p, s in zip(parts, stacks, strict=True)]

    while searches := [search for search in searches if search.goes_on]:
        vectors = [search.lanczos.vector * search.fits.row_scales for search in searches]
        sums = times(vectors, features.matrix)
        for search, own in zip(searches, sums, strict=True):
            own *= search.fits.column_weights
        for search, product in zip(searches, times(sums, features.matrix.T), strict=True):
            search.advance(product * search.fits.row_scales)
