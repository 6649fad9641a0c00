"""Cells that share a guide or a well are not independent. This is what such units add to a comparison.

Every unit of a kind adds its own random shift to a feature, with `rho` times the variance of one cell. A
comparison is a weighted sum of cells, so its variance is `v + sum(load * rho)` over the kinds, where `v` and
the loads follow from the weights. `rho` is learned from comparisons that no perturbation enters: between
the units of the controls, and between those of one perturbation.
"""

from dataclasses import dataclass

import numpy as np
import scipy
from scipy import sparse

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.inference.units import moderated
from crl_core.layout import Layout
from crl_core.preprocessing.nuisance import Regressors
from crl_core.preprocessing.strata import CULTURES, GUIDES

# Plots studied for each kind of unit, up to half of them the controls'. More would change no test.
MOST_PLOTS = 500
# Variances below this share of the largest are rounding: the fit has absorbed those comparisons.
ABSORBED = 1e-6
# Scores count towards a direction by what they have beyond this, which noise seldom has.
CLEAR_Z = 3.0
# Guides differ in how well they work if this share of their clear differences lies along their own effect.
EFFICACY_SHARE = 0.25
# Replicates repeat an effect if its size differs from zero among them at the usual level.
REPEATED_P = 0.05


@dataclass(frozen=True)
class Probes:
    """Independent comparisons between plots of one condition. A plot is a condition's cells in one unit.

    In units of one cell's variance, each has the variance `1 + load * rho`.
    """

    plot: Index  # (cells,), -1 for a cell that is not studied
    weights: Matrix  # (probes, plots)
    rows: Matrix  # (probes, regressors): the multiples of the control fit that they take away
    load: Vector  # (probes,)


@dataclass(frozen=True)
class Excess:
    """What one kind of unit adds to each feature."""

    variance: Vector  # (features,): of a typical probe, moderated; 1 is what its cells explain
    freedom: Vector  # (features,)
    load: float  # of that probe
    n_probes: float  # their effective number
    overlap: float  # a feature's squared correlations with all the others in the probes, summed


def choose_plots(condition: Index, unit: Index, rng: np.random.Generator) -> Index:
    """Each cell's plot, or -1. condition: 0 for the controls. Cells with -1 in either are not studied."""
    known, span = (condition >= 0) & (unit >= 0), unit.max() + 1
    keys, plot, sizes = np.unique((condition * span + unit)[known], return_inverse=True, return_counts=True)
    owner = keys // span
    turn = np.append(-1, rng.permutation(condition.max()))[owner]
    order = np.lexsort((-sizes, turn))
    order = order[(np.bincount(owner)[owner] > 1)[order]]
    controls, others = order[owner[order] == 0], order[owner[order] > 0]
    order = np.concatenate([controls[: MOST_PLOTS // 2], others])[:MOST_PLOTS]
    numbers = np.full(len(keys), -1)
    numbers[order] = np.arange(len(order))
    chosen = np.full(len(unit), -1)
    chosen[known] = numbers[plot]
    return chosen


def fit_probes(design: Regressors, condition: Index, unit: Index, plot: Index, trusted: Mask) -> Probes:
    """The probes among the plots of the `trusted` conditions.

    Where the units are the design's own batches, the probes leave the batches' baselines in.
    """
    cells = np.flatnonzero(plot >= 0)
    first = cells[np.unique(plot[cells], return_index=True)[1]]
    owner, sizes, raw = condition[first], np.bincount(plot[cells]), design.group_means(plot)
    siblings = (owner[:, None] == owner) * sizes
    centre = (np.eye(len(sizes)) - siblings / siblings.sum(axis=1, keepdims=True))[trusted[owner]]
    centre *= np.sqrt(sizes[trusted[owner], None])
    fitted = raw.copy()
    fitted[:, : design.levels.shape[1]] *= not are_batches(design, unit)
    q = centre @ fitted @ design.basis

    def covariance(own: Matrix, with_fit: Matrix, of_fit: Matrix) -> Matrix:
        cross = centre @ with_fit @ q.T
        return centre @ own @ centre.T - cross - cross.T + q @ of_fit @ q.T

    pull = _pull(design, unit)
    by_cells = covariance(np.diag(1 / sizes), (owner == 0)[:, None] * raw @ design.basis, np.eye(q.shape[1]))
    by_units = covariance(unit[first][:, None] == unit[first], pull[unit[first]], pull.T @ pull)
    variances, axes = np.linalg.eigh(by_cells)
    whiten = axes[:, variances > ABSORBED] / np.sqrt(variances[variances > ABSORBED])
    load, axes = np.linalg.eigh(whiten.T @ by_units @ whiten)
    informative = load > ABSORBED * sizes.max()
    mix = (whiten @ axes[:, informative]).T
    return Probes(plot, mix @ centre, mix @ q, load[informative])


def are_batches(design: Regressors, unit: Index) -> bool:
    return np.array_equal(unit[unit >= 0], design.batch[unit >= 0])


def loads(design: Regressors, unit: Index, group: Index) -> Vector:
    """For groups of cells that are compared with the controls, the load over the cells' own variance."""
    sizes, q, pull = np.bincount(group + 1)[1:], design.group_means(group) @ design.basis, _pull(design, unit)
    known = (group >= 0) & (unit >= 0)
    shares = sparse.csr_array((1 / sizes[group[known]], (group[known], unit[known])), (len(sizes), len(pull)))
    load = (shares * shares).sum(axis=1) + np.sum((q @ (pull.T @ pull) - 2 * (shares @ pull)) * q, axis=1)
    return np.where(load > ABSORBED, load, 0) / (1 / sizes + np.sum(q**2, axis=1))


def _pull(design: Regressors, unit: Index) -> Matrix:
    """How far a shift of one unit moves the control fit. Returns (units, regressors)."""
    controls = np.where(design.reference, unit, -1)
    pull = np.bincount(controls + 1)[1:, None] * design.group_means(controls) @ design.basis
    return np.pad(pull, [(0, unit.max() - controls.max()), (0, 0)])


def fit_excess(values: Matrix, load: Vector, level: Vector | None = None) -> Excess:
    """values: (probes, features), in standard deviations of a cell. level: each gene's log expression.

    Without a `level` the features are few, and are to be tested together.
    """
    squares = values.astype(float) ** 2
    typical = max((squares.mean() - 1) / load.mean(), 0)
    spread = 1 + typical * load
    weights = load / spread**2 / np.sum(load / spread**2)
    n_probes = float((weights @ spread) ** 2 / np.sum((weights * spread) ** 2))
    variance, freedom = moderated(weights @ squares, n_probes, level, 1)
    overlap = gene_overlap(values * np.sqrt(weights)[:, None], n_probes) if level is None else 0.0
    return Excess(variance, freedom, float(weights @ load), n_probes, overlap)


def gene_overlap(values: Matrix, n_probes: float) -> float:
    """A column's squared correlations with all the others, summed, less what chance gives."""
    scaled = values / np.maximum(np.linalg.norm(values, axis=0), np.finfo(np.float32).tiny)
    others = values.shape[1] - 1
    wide = scaled if len(scaled) < scaled.shape[1] else scaled.T
    found = np.sum((wide @ wide.T) ** 2) / values.shape[1] - 1
    # One probe cannot show that the features vary independently.
    if n_probes <= 1.5:
        return others
    return float(np.clip((found * n_probes - others) / (n_probes - 1), 0, others))


def inflation(excesses: list[Excess], load: Matrix) -> tuple[Matrix, list[Matrix]]:
    """The factor by which units raise a variance, (groups, features), and each kind's share in its error.

    load: (groups, kinds), from `loads`. A comparison that leans on the units more than the probes do also
    gets the variance that the probes could have missed.
    """
    factor, reaches = np.ones((len(load), 1)), []
    for excess, reach in zip(excesses, load.T, strict=True):
        reach = reach[:, None] / excess.load
        unseen = np.maximum(reach - 1, 0) * np.sqrt(2 / excess.freedom)
        factor = factor + reach * np.maximum(excess.variance - 1, 0) + unseen
        reaches.append(reach * np.maximum(excess.variance, 1))
    return factor, [np.minimum(reach / factor, 1) for reach in reaches]


def deflate(z: Matrix, excesses: list[Excess], load: Matrix) -> Matrix:
    """Normal scores, (groups, features), from scores that took the cells as independent.

    The ratio is Student's with Satterthwaite's degrees of freedom.
    """
    if not excesses:
        return z
    return normal_scores(z, *with_doubt(excesses, load))


def with_doubt(excesses: list[Excess], load: Matrix) -> tuple[Matrix, Matrix]:
    """The factor of `inflation`, and one over its degrees of freedom."""
    factor, shares = inflation(excesses, load)
    doubts = (share**2 / excess.freedom for share, excess in zip(shares, excesses, strict=True))
    return factor, sum(doubts, np.full(factor.shape, 1e-12))


def normal_scores(z: Matrix, factor: Matrix, doubt: Matrix) -> Matrix:
    """Those of `z / sqrt(factor)` on `1 / doubt` degrees of freedom, by Wallace's (1959) formula."""
    return np.sign(z) * (8 + doubt) / (8 + 3 * doubt) * np.sqrt(np.log1p(doubt * z**2 / factor) / doubt)


def deflate_together(z: Vector, excesses: list[Excess], load: Vector) -> tuple[float, float, float]:
    """For a sum of squares of `z`: the share of it that stands, and its two degrees of freedom (Box 1954)."""
    terms, doubt = joint_freedom(len(z), excesses, load[None])
    stands = np.sum(deflate(z[None], excesses, load[None]) ** 2) / max(z @ z, np.finfo(np.float32).tiny)
    return float(stands), float(terms[0]), float(1 / doubt[0])


def joint_freedom(n_features: int, excesses: list[Excess], load: Matrix) -> tuple[Vector, Vector]:
    """For each group's sum of squares: its independent terms, and one over the freedom of its scale."""
    kinds = [
        (share.mean(axis=1) ** 2, excess)
        for share, excess in zip(inflation(excesses, load)[1], excesses, strict=True)
    ]
    none = np.zeros(len(load))
    terms = n_features / (1 + np.max([none, *(share * excess.overlap for share, excess in kinds)], axis=0))
    return terms, sum((share / excess.n_probes for share, excess in kinds), none) / terms + 1e-12


@dataclass(frozen=True)
class Variation:
    """What guides and samples add to the genes, for each kind of unit whose variation could be learned."""

    names: list[str]
    probes: list[Probes]
    excesses: list[Excess]  # over the genes that vary
    load: Matrix  # (singles, kinds)
    apart: Mask  # (singles,): it has cells in batches without controls, whose baselines are unknown
    typical: Vector  # (singles,): the factor by which units raise the variance of its average gene
    rho: dict[str, float]  # for every kind, learned or not: what a unit adds to genes, over what a cell does


def learn_variation(
    layout: Layout,
    design: Regressors,
    means: list[tuple[Index, Matrix]],
    fit: Matrix,
    variance: Vector,
    varies: Mask,
    level: Vector | None = None,
    z: Matrix | None = None,
) -> Variation:
    """means: for each kind, the cells' plots and those plots' mean values. fit: the controls' coefficients.

    variance: of one cell. level: as in `fit_excess`. z: the singles' scores as if cells were independent,
    by which guides and replicates that only differ in strength are known.
    """
    n_singles, sd, rho = len(layout.singles), np.sqrt(variance), dict.fromkeys(layout.units, 0.0)
    names, probes, excesses, load, apart = [], [], [], np.zeros((n_singles, 0)), np.zeros(n_singles, bool)
    for (name, unit), (plot, mean) in zip(layout.units.items(), means, strict=True):
        if not len(mean):
            continue
        trusted = np.ones(n_singles + 1, bool)
        if z is not None and name in (GUIDES, CULTURES):
            residuals = mean - design.group_means(plot) @ design.basis @ fit
            trusted[_unequally_strong(layout, plot, residuals / sd, z, name == CULTURES) + 1] = False
        found = fit_probes(design, layout.code, unit, plot, trusted)
        if name == CULTURES and not len(found.load):
            found = fit_probes(design, layout.code, unit, plot, np.ones(n_singles + 1, bool))
        if len(found.load):
            values = (found.weights @ mean - found.rows @ fit) / sd
            excess = fit_excess(values[:, varies], found.load, level)
            names.append(name)
            probes.append(found)
            excesses.append(excess)
            load = np.column_stack([load, loads(design, unit, layout.single)])
            apart |= (load[:, -1] > 0) & are_batches(design, unit)
            rho[name] = max(float(np.average(excess.variance, weights=variance[varies])) - 1, 0) / excess.load
    typical = np.array([inflation(excesses, row[None])[0].mean() for row in load])
    return Variation(names, probes, excesses, load, apart, typical, rho)


def _unequally_strong(layout: Layout, plot: Index, residuals: Matrix, z: Matrix, repeated: bool) -> Index:
    """The singles whose guides or replicates do the same thing to different degrees, which is no noise.

    residuals: (plots, genes), each one's mean in standard deviations of a cell.
    repeated: the effect must also stand out from those degrees. Cultures that differ along one program
    would otherwise pass for that.
    """
    sizes, owner = np.bincount(plot[plot >= 0]), np.zeros(len(residuals), int)
    owner[plot[plot >= 0]] = layout.single[plot >= 0]
    unequal = []
    for single in np.unique(owner[owner >= 0]):
        means, n = residuals[owner == single], sizes[owner == single]
        apart, effect = _clear(np.sqrt(n)[:, None] * (means - n @ means / n.sum())), _clear(z[single])
        if np.sum((apart @ effect) ** 2) > EFFICACY_SHARE * np.sum(apart**2) * (effect @ effect):
            unequal += [single] * bool(
                not repeated or scipy.stats.ttest_1samp(means @ effect, 0).pvalue < REPEATED_P
            )
    return np.array(unequal, int)


def _clear(z: Matrix) -> Matrix:
    return np.sign(z) * np.maximum(np.abs(z, dtype=float) - CLEAR_Z, 0)
