"""Which perturbations change the shares of the cell types."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import ndtr
from scipy.stats import false_discovery_control

from crl_core.arrays import Index, Mask, Matrix
from crl_core.effects.units import choose_plots, deflate, fit_excess, fit_probes, loads
from crl_core.preprocessing.normalisation import group_sums
from crl_core.preprocessing.nuisance import make_design
from crlflow.data.labels.groupings import CELL_TYPE, stratify
from crlflow.data.vocabulary import CONTROL, Screen

MIX_CHANGED = "changes the mix of cell types"


def mix_changes(
    screen: Screen, clusters: list[str], units: Index, fdr: float
) -> Iterator[tuple[str, str, str]]:
    """Checks for the singles under which a type's share differs from that among the controls.

    Cells of a type that no control has count too, although the other tests leave them out.
    """
    groupings, singles, condition = screen.groupings, screen.singles, screen.cells["condition"].to_numpy(str)
    columns = [name for name in groupings.populations if CELL_TYPE.search(name)] + clusters
    if not columns or not singles:
        return
    code = pd.Index([CONTROL, *singles]).get_indexer(condition)
    others = [name for name in groupings.populations if name not in columns]
    batch = pd.factorize(stratify(groupings.table, others, groupings.samples, condition)[0])[0]
    name = columns[-1]
    types = pd.get_dummies(groupings.table[name].astype(str), dtype=np.float32)
    shares, expected, z = _compare_shares(types.to_numpy(), code, batch, units)
    q = false_discovery_control(np.minimum(2 * ndtr(-np.abs(z).max(axis=1)) * z.shape[1], 1))
    for single in np.flatnonzero(q <= fdr):
        most = np.argmax(shares[single] - expected[single])
        detail = (
            f"{name} {types.columns[most]} holds {shares[single, most]:.0%} of its cells, against "
            f"{max(expected[single, most], 0):.0%} of the controls (q = {q[single]:.1g}). Its effect and its "
            "genes are only what changes within the types that the controls have."
        )
        yield singles[single], MIX_CHANGED, detail


def _compare_shares(types: Matrix, code: Index, batch: Index, units: Index) -> tuple[Matrix, Matrix, Matrix]:
    """Each single's shares of the types, those of controls from its batches, and the normal scores."""
    control: Mask = code == 0
    design, cells = make_design(batch, np.empty((len(code), 0)), control), np.flatnonzero(code > 0)
    group, sizes = code[cells] - 1, np.bincount(code[cells] - 1)[:, None]
    fit, q = (
        design.rows(np.flatnonzero(control)).T @ types[control],
        design.group_means(cells, group) @ design.basis,
    )
    shares, expected = group_sums(types[cells], group, len(sizes)) / sizes, q @ fit
    variance = np.maximum(types[code >= 0].var(axis=0), 1 / len(code))
    # A share near zero has a small variance, so each side's own is the least that is assumed.
    own, shared = np.maximum(shares * (1 - shares), variance) / sizes, np.sum(q**2, axis=1, keepdims=True)
    z = (shares - expected) / np.sqrt(own + variance * shared)
    excesses, load = [], np.zeros((len(sizes), 0))
    for unit in units.T:
        plot = choose_plots(code, unit, np.random.default_rng(0))
        if len(studied := np.flatnonzero(plot >= 0)):
            probes = fit_probes(design, code, unit, plot, np.ones(len(sizes) + 1, bool))
            if len(probes.load):
                values = probes.of_cells(studied, types[studied]) - probes.rows @ fit
                excesses.append(fit_excess(values / np.sqrt(variance), probes.load))
                load = np.column_stack([load, loads(design, unit, cells, group)])
    return shares, expected, deflate(z, excesses, load)
