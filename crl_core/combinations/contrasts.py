"""The noise in each measured combination's contrast with its singles, for cells, samples and summaries."""

from dataclasses import dataclass, replace

import numpy as np

from crl_core.arrays import Index, Matrix, Stack, Vector
from crl_core.combinations.means import MEDIAN_SQUARE, Means, row_noise, sampling_noise
from crl_core.combinations.measured import Measured
from crl_core.combinations.predictor import Members, Predictor, Responses
from crl_core.effects.summaries import PATTERNS
from crl_core.linalg import map_spectrum
from crl_core.preprocessing.reduction import leading_directions

# The screen's patterns are those of this many of its strongest singles, and as many combinations.
PATTERN_ROWS = 100
# A summary does not say how its genes vary together. Its k-th pattern is taken to hold this share over k of
# the cells' variance. In the controls of Papalexi et al. (2021) the first four hold 0.1 to 0.25% each.
SHARED_VARIANCE = 0.005
# A variance from the median square is as steady as a plain one from this share of the values.
MEDIAN_EFFICIENCY = 0.37
# No mean is taken to be more exact than this share of the changes' size.
PRECISION = 1e-3
# The batches' offsets matter once their error is this share of a combination's own.
MOST_ADRIFT = 0.02


@dataclass(frozen=True)
class Contrast:
    """One combination, on the `genes` that vary and that it does not target.

    The rows of `values` are the controls, the members and the combination. Each has `errors` gene by gene,
    and errors along the `shared` directions (n, genes) with covariance `spreads` (rows, n, n).
    widest: the errors as the test of one gene takes them, with `doubt` (genes,) one over their degrees of
    freedom. freedom: those of a sum over the genes.
    """

    genes: Index
    values: Matrix
    errors: Matrix
    shared: Matrix
    spreads: Stack
    widest: Matrix
    doubt: Vector
    freedom: float

    def covariance(self, directions: Matrix, slopes: Matrix) -> Matrix:
        """That of `directions` (n, genes) times the sum of the rows, weighted by `slopes` (rows, genes)."""
        own = directions * np.sum(slopes**2 * self.errors, axis=0) @ directions.T
        along = np.array([directions * row @ self.shared.T for row in slopes])
        return own + np.sum(along @ self.spreads @ along.mT, axis=0)


class Patterns:
    """The leading directions among the strongest singles and the strongest departures from their sums."""

    def __init__(self, sizes: Vector, measured: Measured, sd: Vector) -> None:
        """sizes: those of the singles' changes. measured: with numbers of cells."""
        singles, means, self.sd = measured.singles, measured.means, sd
        assert singles.cells is not None and means.cells is not None
        alone = np.argsort(-sizes, kind="stable")[:PATTERN_ROWS]
        departures = (means.values - singles.values[0] - singles.added(measured.members)) / sd
        noise = 1 / means.cells + [np.sum(1 / singles.cells[np.add(each, 1)]) for each in measured.members]
        joint = np.argsort(-np.sum(departures**2, axis=1) / noise, kind="stable")[:PATTERN_ROWS]
        self.rows = np.vstack([(singles.values[1 + alone] - singles.values[0]) / sd, departures[joint]])
        self.precision = np.r_[singles.cells[1 + alone], 1 / noise[joint]]
        self.members = [*({single} for single in alone), *(set(measured.members[each]) for each in joint)]
        # The multiple of the controls' noise that each row holds.
        self.control = np.array([-1 if len(each) == 1 else len(each) - 1 for each in self.members])

    def without(self, members: Members) -> Matrix:
        """(patterns, genes), to multiply changes by. They have no noise of these members or the controls."""
        others = np.array([each.isdisjoint(members) for each in self.members])
        scale = np.sqrt(self.precision[others])
        rows, control = scale[:, None] * self.rows[others], scale * self.control[others]
        return _leading(rows - np.outer(control, control @ rows / (control @ control + 1e-30))) / self.sd

    def assumed(self) -> Matrix:
        """Loadings (patterns, genes) on the cells' variation, as `SHARED_VARIANCE` has it."""
        axes = _leading(np.sqrt(self.precision)[:, None] * self.rows)
        return np.sqrt(SHARED_VARIANCE * len(self.sd) / np.arange(1, len(axes) + 1))[:, None] * axes * self.sd


def _leading(rows: Matrix) -> Matrix:
    """Up to twice `PATTERNS` orthonormal directions, (n, genes). The rows are in units of their noise."""
    return leading_directions(rows, 2 * PATTERNS, 1e-3).T if rows.any() else rows[:0]


class Contrasts:
    """Each measured combination's `Contrast`, by its number."""

    def __init__(self, predictor: Predictor, measured: Measured) -> None:
        self.responses, self.untargeted = predictor.responses, measured.untargeted()
        self.pooled, self.least = predictor.singles.gene_noise, np.zeros((len(measured.members), 1))
        if not measured.has_errors:
            measured, self.pooled, self.least = _guessed(measured)
        self.measured, self.changes = measured, predictor.singles.changes
        self.patterns = Patterns(predictor.singles.sizes(), measured, np.sqrt(self.pooled))
        known = self.responses.slopes if self.responses else measured.means.shared
        self.shared, self.is_assumed = self.patterns.assumed() if known is None else known, known is None

    def directions(self, number: int) -> Matrix:
        """The patterns to test a combination along. There are none if they may hold its batches' error."""
        adrift, cells = self.measured.adrift, self.measured.means.cells
        if adrift is not None and cells is not None and adrift[number] * cells[number] > MOST_ADRIFT:
            return self.patterns.rows[:0]
        return self.patterns.without(self.measured.members[number])

    def __getitem__(self, number: int) -> Contrast:
        measured, units, members = self.measured, self.measured.units, np.array(self.measured.members[number])
        parts = measured.singles.take(np.r_[0, 1 + members]), measured.means.take(np.r_[number])
        values = np.vstack([part.values for part in parts]).astype(float)
        genes = np.flatnonzero(self.untargeted[number] & (np.ptp(values, axis=0) > 0))
        cells = np.concatenate([part.cells for part in parts if part.cells is not None], dtype=float)[:, None]
        errors = np.vstack([each for part in parts if (each := part.errors(self.pooled)) is not None])
        # A rare gene's variance is often far too small in one group of cells.
        widest = np.maximum((errors * cells).max(axis=0), self.least[number]) / cells
        factor, doubt = (units.factor[number], units.doubt[number]) if units else (np.ones(len(values.T)), 0)
        freedom = max(cells.min() - 1, 1) if measured.means.freedom is None else measured.means.freedom
        doubt = doubt + 1 / (factor**2 * freedom)
        if measured.adrift is not None:
            more = 1 + measured.adrift[number] * cells[-1]
            cells[-1], errors[-1], widest[-1] = cells[-1] / more, errors[-1] * more, widest[-1] * more
        least = (PRECISION * np.std(values - values[0])) ** 2
        errors, widest = errors + least, widest + least
        spreads = _spreads(self.responses, members) if self.responses else np.eye(len(self.shared))
        spreads, shared = spreads / cells[:, None] * (units.shared[number] if units else 1), self.shared
        errors, widest = errors * factor, widest * factor
        if units:
            # Other guides than the singles' make the combination stronger or weaker along each member.
            strength, changes = units.strength[number], self.changes[members]
            shared, spreads = (
                np.vstack([shared, changes]),
                np.pad(spreads, [(0, 0), *[(0, len(members))] * 2]),
            )
            spreads[-1, -len(members) :, -len(members) :] = np.diag(strength)
            widest[-1] += strength @ changes**2
        return Contrast(
            genes=genes,
            values=values[:, genes],
            errors=errors[:, genes],
            shared=shared[:, genes],
            spreads=spreads,
            widest=widest[:, genes],
            doubt=doubt[genes],
            freedom=len(genes) if self.is_assumed else 1 / doubt.mean(),
        )


def _spreads(responses: Responses, rows: Index) -> Stack:
    """The latents' covariance in the controls, each member and the combination, none below the controls'."""
    share, shift = responses.fraction[rows, None, None], responses.shift[rows, :, None]
    identity = np.eye(shift.shape[1])
    beyond = share * (responses.covariance[rows] - identity + (1 - share) * shift @ shift.mT)
    wider = [map_spectrum(each, lambda values: values.clip(min=0)) for each in beyond]
    return identity + np.array([0 * identity, *wider, np.sum(wider, axis=0)])


def _guessed(measured: Measured) -> tuple[Measured, Vector, Matrix]:
    """The same with variances and numbers of cells that are read off the means, and those variances.

    Most combinations leave a given gene additive, and most genes add in a given combination. Last comes the
    variance (combinations, genes) that they show so, which also has what a gene shares with others.
    """
    singles, means, count = measured.singles, measured.means, len(measured.members)
    used = np.union1d(np.concatenate(measured.members), np.arange(len(singles.values) - 1)[:PATTERN_ROWS])
    values = np.vstack([singles.values[np.r_[0, 1 + used]], means.values]).astype(float)
    moving = np.ptp(values, axis=0) > 0
    # As in `sampling_noise`, the controls' own noise is taken not to matter.
    noise = np.r_[1e-9, row_noise((values[1:] - values[0])[:, moving], values[0, moving])]
    variance, of_singles = sampling_noise(Means(values, None, 1 / noise))[1], np.ones(len(singles.values))
    of_singles[np.r_[0, 1 + used]], own = noise[:-count], noise[-count:]
    total = own + [of_singles[np.add(each, 1)].sum() for each in measured.members]
    squares = (means.values - values[0] - singles.added(measured.members)) ** 2 / total[:, None]
    seen = np.median((squares / variance)[:, moving], axis=1, keepdims=True) / MEDIAN_SQUARE
    # The quietest quarter of the combinations is taken to depart by noise alone.
    variance, seen = variance * max(np.quantile(seen, 0.25), 1), np.maximum(seen, 1)
    least = seen * np.median(squares / seen, axis=0) / MEDIAN_SQUARE
    freedom = np.full(len(variance), max(MEDIAN_EFFICIENCY * count, 1))
    singles, means = (
        Means(each.values, np.broadcast_to(variance, each.values.shape), 1 / rows, freedom=freedom)
        for each, rows in ((singles, of_singles), (means, own))
    )
    return replace(measured, singles=singles, means=means), variance, least
