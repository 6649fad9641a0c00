"""Experiments with a few cultures for each condition, each of which has its own expression.

The targets do nothing. With `planted`, a further one doubles ten genes.
"""

import anndata
import numpy as np
import pandas as pd

from crl_core.layout import CONTROL
from crlflow.data.simulated.nuisances import PLANTED, PLANTED_GENES

# Of a culture's log rates, and of those that the cultures of one day share.
CULTURE_SD, DAY_SD = 0.15, 0.2
CELLS, CONTROL_CELLS = 300, 900
# The genes, and the mean and standard deviation of their log counts.
IN_CELLS, IN_BULK = (200, 0.5, 0.8), (2000, 4.5, 1.8)


def cultured_screen(
    seed: int, replicates: int, targets: int, factors: int, paired: bool, bulk: bool, planted: bool = False
) -> anndata.AnnData:
    """The column `culture` has the replicates.

    factors: cultures differ along this many programs, or with 0 in every gene by itself.
    paired: each replicate is a day with a culture of every condition. Otherwise it is one culture.
    bulk: each culture is one row, and not hundreds of cells.
    """
    rng, (n_genes, mean, sd) = np.random.default_rng(seed), IN_BULK if bulk else IN_CELLS
    labels = np.array([CONTROL, *(f"T{number}" for number in range(targets)), *[PLANTED] * planted])
    sizes = replicates if bulk else np.where(labels == CONTROL, CONTROL_CELLS, CELLS)
    condition = np.repeat(np.arange(len(labels)), sizes)
    day, shape = np.arange(len(condition)) % replicates, (len(labels) * replicates, n_genes)
    shifts = rng.normal(0, CULTURE_SD, shape)
    if factors:
        shifts = shifts[:, :factors] @ rng.normal(0, factors**-0.5, (factors, n_genes))
    culture, level = condition * replicates + day, rng.normal(mean, sd, n_genes)
    level[: len(PLANTED_GENES)] = mean + sd / 2
    log_rate = level + rng.normal(0, 0.3, (len(day), 1)) + shifts[culture]
    log_rate += paired * rng.normal(0, DAY_SD, (replicates, n_genes))[day]
    log_rate[labels[condition] == PLANTED, : len(PLANTED_GENES)] += np.log(2)
    obs = pd.DataFrame(
        {"perturbation": labels[condition], "culture": [f"c{n}" for n in (day if paired else culture)]}
    )
    var = pd.DataFrame(index=[f"G{number}" for number in range(n_genes)])
    return anndata.AnnData(
        rng.poisson(np.exp(log_rate)).astype(np.float32), obs=obs.rename(index=str), var=var
    )
