"""The responder model: a perturbation changes one mechanism, in a fraction of its cells.

Controls are Gaussian, `x = whitening (y - mean) ~ N(0, I)`. A program is a unit direction `a`. A cell
that escapes is a control. In a cell that responds, everything across `a` is as in the controls, and
along `a` the old mechanism `a . x ~ N(0, 1)` gives way to `sharpness (h . x) - shift ~ N(0, 1)`. So

    log responder(x) / control(x) = (a . x)^2 / 2 - (sharpness h . x - shift)^2 / 2 + log |sharpness h . a|,

whose gradient is LSCALE-I's score difference. The perturbations of a program share `a` and `h`; each
has its own sharpness, shift and responder fraction. Measurement noise leaves this form as it is, and
is taken out afterwards, when `h` is read as edges.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import optimize, sparse
from scipy.special import expit, log_expit

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.environments import Environments

# A Beta(3, 2) prior on a responder fraction settles it where a weak effect cannot.
RESPONDING_PRIOR, ESCAPING_PRIOR = 2.0, 1.0
# Prior precision of a log sharpness. It also fixes the scale that sharpness and `h` could trade.
SHARPNESS_PRECISION = 4.0
# Prior precision of a shift and of an entry of `h`: a standard deviation of ten, to keep them finite.
WIDE_PRECISION = 0.01
# Pseudo-cells of identity covariance that keep the controls' covariance invertible in a tiny screen.
PRIOR_CELLS = 1.0
# Stop when no parameter is further from its optimum than about this share of a standard error.
TOLERANCE = 0.01
# A refit, which knows the standard errors, is only asked for the rough size of an edge.
REFIT_TOLERANCE = 0.2
MAX_ITERATIONS, REFIT_ITERATIONS = 1000, 25
# Finite-difference step, in standard errors.
DIFFERENCE_STEP = 1e-4


@dataclass(frozen=True)
class Mechanisms:
    """The model's parameters, or anything of their shape such as a gradient."""

    mean: Vector  # (k,)
    whitening: Matrix  # (k, k), lower triangular
    direction: Matrix  # (programs, k): `a`, before it is scaled to unit length
    reading: Matrix  # (programs, k): `h`
    log_sharpness: Vector  # (perturbations,)
    shift: Vector  # (perturbations,)
    log_odds: Vector  # (perturbations,): of responding

    def flat(self) -> Vector:
        shared = [self.mean, self.whitening[np.tri(len(self.mean), dtype=bool)]]
        own = [self.log_sharpness, self.shift, self.log_odds]
        return np.concatenate([*shared, self.direction.ravel(), self.reading.ravel(), *own])

    def like(self, flat: Vector) -> "Mechanisms":
        """The inverse of `flat`, for parameters of this shape."""
        n, k = self.direction.shape
        shared = k + k * (k + 1) // 2
        whitening = np.zeros((k, k))
        whitening[np.tri(k, dtype=bool)] = flat[k:shared]
        direction, reading = flat[shared : shared + 2 * n * k].reshape(2, n, k)
        return Mechanisms(flat[:k], whitening, direction, reading, *flat[shared + 2 * n * k :].reshape(3, -1))

    def of(self, programs: Mask, node: Index) -> "Mechanisms":
        """Those of the chosen programs and their perturbations."""
        own = (values[programs[node]] for values in (self.log_sharpness, self.shift, self.log_odds))
        return Mechanisms(self.mean, self.whitening, self.direction[programs], self.reading[programs], *own)

    @cached_property
    def length(self) -> Matrix:
        return np.linalg.norm(self.direction, axis=1, keepdims=True)

    @cached_property
    def axis(self) -> Matrix:
        """The programs' unit directions. Returns (programs, k)."""
        return self.direction / self.length

    @cached_property
    def gain(self) -> Vector:
        """`h . a`. Returns (programs,)."""
        return (self.reading * self.axis).sum(axis=1)

    def whiten(self, values: Matrix) -> Matrix:
        return (values - self.mean) @ self.whitening.T

    def project(self, values: Matrix, program: Index) -> Matrix:
        """`a . x` and `h . x` of each cell's own program (cells,). Returns (2, cells)."""
        x = self.whiten(values)
        return np.array([(x * rows[program]).sum(axis=1) for rows in (self.axis, self.reading)])

    def displacement(self, node: Index) -> Vector:
        """How far each perturbation moves its responders along their program's direction."""
        return self.shift * np.exp(-self.log_sharpness) / self.gain[node]


@dataclass(frozen=True)
class Terms:
    """What each perturbed cell adds to the log-likelihood of a control. All are (cells,)."""

    old: Vector  # a . x
    new: Vector  # sharpness h . x - shift
    sharpness: Vector
    probability: Vector  # that the cell responded
    log_ratio: Vector  # of the mixture to the controls' density


def cell_terms(model: Mechanisms, node: Index, perturbation: Index, old: Vector, read: Vector) -> Terms:
    """Evaluate the mixture in cells of which `old` is `a . x` and `read` is `h . x`."""
    sharpness = np.exp(model.log_sharpness)[perturbation]
    new = sharpness * read - model.shift[perturbation]
    constant = model.log_odds + model.log_sharpness + np.log(np.abs(model.gain))[node]
    odds = (old**2 - new**2) / 2 + constant[perturbation]
    small = np.exp(-np.abs(odds))
    log_ratio = np.maximum(odds, 0) + np.log(1 + small) - np.logaddexp(0, model.log_odds)[perturbation]
    return Terms(old, new, sharpness, np.where(odds > 0, 1, small) / (1 + small), log_ratio)


class Likelihood:
    """The penalised log-likelihood of a screen whose controls are roughly white.

    The controls' density needs only the first two moments of all cells, and a perturbed cell adds
    two projections, so an evaluation costs (cells x k) and not (cells x k^2).
    """

    def __init__(self, data: Environments) -> None:
        self.data, self.node = data, data.node
        program = np.r_[-1, data.node][data.environment]
        self.order = order = np.argsort(program, kind="stable")
        self.controls, *self.blocks = np.split(
            data.values[order], np.searchsorted(program[order], np.arange(data.nodes))
        )
        self.perturbation = data.environment[order][len(self.controls) :] - 1
        self.ends = np.cumsum([len(block) for block in self.blocks])[:-1]
        self.sizes = np.bincount(self.perturbation, minlength=len(self.node))
        self.cells = len(data.values) + PRIOR_CELLS
        self.total = data.values.sum(axis=0)
        self.squares = data.values.T @ data.values + PRIOR_CELLS * np.eye(data.values.shape[1])

    def terms(self, model: Mechanisms) -> Terms:
        functionals = np.stack([model.axis, model.reading], axis=1) @ model.whitening
        centres = (functionals @ model.mean)[..., None]
        projections = [f @ y.T - c for f, y, c in zip(functionals, self.blocks, centres, strict=True)]
        return cell_terms(model, self.node, self.perturbation, *np.concatenate(projections, axis=1))

    def _by_perturbation(self, values: Vector) -> Vector:
        return np.bincount(self.perturbation, values, len(self.node))

    def _log_prior(self, model: Mechanisms) -> float:
        """The priors, and a term that holds each direction near unit length, which the data leave free."""
        fraction = RESPONDING_PRIOR * log_expit(model.log_odds) + ESCAPING_PRIOR * log_expit(-model.log_odds)
        wide = WIDE_PRECISION * ((model.shift**2).sum() + (model.reading**2).sum())
        length = np.bincount(self.node, self.sizes + 1) @ (model.length[:, 0] - 1) ** 2
        return float(
            fraction.sum() - (SHARPNESS_PRECISION * (model.log_sharpness**2).sum() + wide + length) / 2
        )

    def __call__(self, model: Mechanisms) -> tuple[float, Mechanisms]:
        """The value, up to a constant, and its gradient."""
        terms, whitening, axis = self.terms(model), model.whitening, model.axis
        total = self.total - self.cells * model.mean
        squares = self.squares - np.outer(self.total, model.mean) - np.outer(model.mean, total)
        scale = np.diag(whitening)
        value = self.cells * np.log(np.abs(scale)).sum() - (whitening @ squares * whitening).sum() / 2

        pull = terms.probability * terms.new
        slopes = np.stack([terms.probability * terms.old, -pull * terms.sharpness])
        parts = np.split(slopes, self.ends, axis=1)
        sums = np.array([part.sum(axis=1) for part in parts])
        moments = np.array([part @ y for part, y in zip(parts, self.blocks, strict=True)])
        on_old, on_new = (moments - sums[..., None] * model.mean).transpose(1, 0, 2)
        responders, on_shift = self._by_perturbation(terms.probability), self._by_perturbation(pull)
        jacobian = (np.bincount(self.node, responders) / model.gain)[:, None]
        on_axis = on_old @ whitening.T + jacobian * model.reading
        held = np.bincount(self.node, self.sizes + 1)[:, None] * (model.length - 1) * axis
        fraction = expit(model.log_odds)
        gradient = Mechanisms(
            mean=whitening.T @ (whitening @ total - sums[:, 0] @ axis - sums[:, 1] @ model.reading),
            whitening=np.diag(self.cells / scale)
            - whitening @ squares
            + axis.T @ on_old
            + model.reading.T @ on_new,
            direction=(on_axis - (on_axis * axis).sum(axis=1, keepdims=True) * axis) / model.length - held,
            reading=on_new @ whitening.T + jacobian * axis - WIDE_PRECISION * model.reading,
            log_sharpness=responders
            - self._by_perturbation(pull * terms.new)
            - model.shift * on_shift
            - SHARPNESS_PRECISION * model.log_sharpness,
            shift=on_shift - WIDE_PRECISION * model.shift,
            log_odds=responders
            + RESPONDING_PRIOR
            - (self.sizes + RESPONDING_PRIOR + ESCAPING_PRIOR) * fraction,
        )
        return float(value + terms.log_ratio.sum() + self._log_prior(model)), gradient

    def rough_errors(self, model: Mechanisms) -> Vector:
        """Standard errors to an order of magnitude, flat, by which to scale the parameters."""
        k, sizes = len(model.mean), self.sizes + 1.0
        reach = 1 + model.displacement(self.node) ** 2
        cells, moved = np.bincount(self.node, sizes)[:, None], np.bincount(self.node, sizes * reach)[:, None]
        shared = np.full(k, self.cells)
        information = Mechanisms(
            shared,
            np.tile(shared, (k, 1)),
            np.tile(moved, k),
            np.tile(cells, k),
            sizes * (1 + model.shift**2),
            sizes,
            sizes / 6,
        )
        return information.flat() ** -0.5

    def curvature(self, model: Mechanisms) -> Matrix:
        """Minus the Hessian, by differences of the analytic gradient. Returns (parameters, parameters)."""
        flat, steps = model.flat(), DIFFERENCE_STEP * self.rough_errors(model)
        here = self(model)[1].flat()
        rows = np.array([here - self(model.like(flat + step))[1].flat() for step in np.diag(steps)])
        rows /= steps[:, None]
        return (rows + rows.T) / 2

    def influences(self, model: Mechanisms, onto: Matrix) -> Matrix:
        """`onto^T s_c` for each cell's score s_c. Their products are the filling of a sandwich.

        onto: (parameters, statistics). Returns (cells, statistics), in the order of the data.
        """
        index = model.like(np.arange(len(onto), dtype=float))
        shared = onto[: len(model.mean) * (len(model.mean) + 3) // 2]
        parts = [_shared_scores(model, self.controls, -model.whiten(self.controls)) @ shared]
        terms, cells = self.terms(model), np.split(np.arange(len(self.perturbation)), self.ends)
        for i, (y, rows) in enumerate(zip(self.blocks, cells, strict=True)):
            x, a, h, which = model.whiten(y), model.axis[i], model.reading[i], self.perturbation[rows]
            r, new = terms.probability[rows, None], terms.new[rows, None]
            on_old, on_new = r * terms.old[rows, None], -r * new * terms.sharpness[rows, None]
            on_axis = (
                (on_old * x + r * h / model.gain[i]) @ (np.eye(len(a)) - np.outer(a, a)) / model.length[i]
            )
            parts.append(
                _shared_scores(model, y, on_old * a + on_new * h - x) @ shared
                + on_axis @ onto[index.direction[i].astype(int)]
                + (on_new * x + r * a / model.gain[i]) @ onto[index.reading[i].astype(int)]
                + r
                * (1 - new * (new + model.shift[which, None]))
                * onto[index.log_sharpness[which].astype(int)]
                + r * new * onto[index.shift[which].astype(int)]
                + (r - expit(model.log_odds[which, None])) * onto[index.log_odds[which].astype(int)]
            )
        return np.vstack(parts)[np.argsort(self.order)]


def _shared_scores(model: Mechanisms, values: Matrix, on_x: Matrix) -> Matrix:
    """Cells' scores for the mean and the whitening, from their derivatives `on_x` (cells, k) in x."""
    row, column = np.tril_indices(len(model.mean))
    on_whitening = on_x[:, row] * (values - model.mean)[:, column]
    on_whitening[:, row == column] += 1 / np.diag(model.whitening)
    return np.column_stack([-on_x @ model.whitening, on_whitening])


def maximise(
    likelihood: Likelihood, start: Mechanisms, root: Matrix | None = None
) -> tuple[Mechanisms, bool]:
    """Climb to the nearest maximum by L-BFGS. Returns it and whether it was reached.

    root: a square root of the parameters' covariance. With it a refit takes a handful of steps.
    """
    origin = start.flat()
    scale = sparse.diags_array(likelihood.rough_errors(start)) if root is None else root.astype(float)

    def loss(step: Vector) -> tuple[float, Vector]:
        value, gradient = likelihood(start.like(origin + scale @ step))
        return -value, -(scale.T @ gradient.flat())

    tolerance, limit = (TOLERANCE, MAX_ITERATIONS) if root is None else (REFIT_TOLERANCE, REFIT_ITERATIONS)
    options = {"gtol": tolerance, "ftol": 0.0, "maxiter": limit, "maxcor": 20}
    found = optimize.minimize(loss, np.zeros(len(origin)), jac=True, method="L-BFGS-B", options=options)
    return start.like(origin + scale @ found.x), bool(found.success)
