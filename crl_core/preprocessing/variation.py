"""How much guides and samples vary where no perturbation differs, and what that does to the tests."""

from dataclasses import dataclass

import numpy as np

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.layout import Layout
from crl_core.preprocessing.genes import GeneNoise
from crl_core.preprocessing.nuisance import Design
from crl_core.preprocessing.strata import CULTURES, GUIDES
from crl_core.preprocessing.units import (
    Excess,
    Probes,
    are_batches,
    deflate,
    fit_excess,
    fit_probes,
    inflation,
    loads,
)

# Scores count towards a direction by what they have beyond this, which noise seldom has.
CLEAR_Z = 3.0
# Guides differ in how well they work if this share of their clear differences lies along their own effect.
EFFICACY_SHARE = 0.25


@dataclass(frozen=True)
class Variation:
    """For each kind of unit whose variation could be learned."""

    names: list[str]
    probes: list[Probes]
    genes: list[Excess]  # over the genes that vary
    load: Matrix  # (singles, kinds)
    apart: Mask  # (singles,): it has cells in batches without controls, whose baselines are unknown
    typical: Vector  # (singles,): the factor by which units raise the variance of its average gene
    rho: dict[str, float]  # for every kind, learned or not: what a unit adds to genes, over what a cell does

    def normal_scores(self, scores: Matrix, singles: slice) -> Matrix:
        """From rows of the matrix "gene_z", over the genes that vary, to scores that hold gene by gene."""
        return deflate(scores * np.sqrt(self.typical[singles, None]), self.genes, self.load[singles])


def learn_variation(
    layout: Layout,
    design: Design,
    plots: list[Index],
    means: list[Matrix],
    fit: Matrix,
    noise: GeneNoise,
    z: Matrix,
    varies: Mask,
) -> Variation:
    """means: for each kind, its plots' mean values. fit: the controls' coefficients. z: as if independent."""
    cells = np.flatnonzero(layout.single >= 0)
    level = np.log(np.maximum(np.abs(noise.mean), np.sqrt(noise.variance) / 10))[varies]
    names, probes, genes, load, apart = [], [], [], np.zeros((len(z), 0)), np.zeros(len(z), bool)
    for (name, unit), plot, mean in zip(layout.units.items(), plots, means, strict=True):
        if not len(mean):
            continue
        trusted = np.ones(len(z) + 1, bool)
        if name in (GUIDES, CULTURES):
            studied = np.flatnonzero(plot >= 0)
            residuals = mean - design.group_means(studied, plot[studied]) @ design.basis @ fit
            trusted[_unequally_strong(layout, plot, residuals / np.sqrt(noise.variance), z) + 1] = False
        found = fit_probes(design, layout.code, unit, plot, trusted)
        if len(found.load):
            values = (found.weights @ mean - found.rows @ fit) / np.sqrt(noise.variance)
            names.append(name)
            probes.append(found)
            genes.append(fit_excess(values[:, varies], found.load, level))
            load = np.column_stack([load, loads(design, unit, cells, layout.single[cells])])
            apart |= (load[:, -1] > 0) & are_batches(design, unit)
    typical = np.array([inflation(genes, row[None])[0].mean() for row in load])
    rho = dict.fromkeys(layout.units, 0.0)
    for name, excess in zip(names, genes, strict=True):
        rho[name] = (
            max(float(np.average(excess.variance, weights=noise.variance[varies])) - 1, 0) / excess.load
        )
    return Variation(names, probes, genes, load, apart, typical, rho)


def _unequally_strong(layout: Layout, plot: Index, residuals: Matrix, z: Matrix) -> Index:
    """The singles whose guides or replicates do the same thing to different degrees, which is no noise.

    residuals: (plots, genes), each one's mean in standard deviations of a cell.
    """
    sizes, owner = np.bincount(plot[plot >= 0]), np.zeros(len(residuals), int)
    owner[plot[plot >= 0]] = layout.single[plot >= 0]
    unequal = []
    for single in np.unique(owner[owner >= 0]):
        means, n = residuals[owner == single], sizes[owner == single]
        apart, effect = _clear(np.sqrt(n)[:, None] * (means - n @ means / n.sum())), _clear(z[single])
        if np.sum((apart @ effect) ** 2) > EFFICACY_SHARE * np.sum(apart**2) * (effect @ effect):
            unequal.append(single)
    return np.array(unequal, int)


def _clear(z: Matrix) -> Matrix:
    return np.sign(z) * np.maximum(np.abs(z, dtype=float) - CLEAR_Z, 0)
