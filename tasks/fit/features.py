"""From a cell's values to standardised features. It needs no other cell, so it also serves new input."""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Matrix, Vector
from crl_core.preprocessing.normalisation import CAP_SD, Scale
from crl_core.preprocessing.preparation import LEAST_SD
from crlflow.data.vocabulary import Screen

# A measurement with no more than this share of its size left over is constant, and is left out.
ROUNDING = 1e-7


@dataclass(frozen=True)
class Features:
    """Log expression or measurements, less what batch, depth and covariates explain, standardised.

    Pixels are left as they are: they have no terms, and a deviation of 1.
    """

    genes: list[str]
    scale: Scale
    depth: float  # the median, to which counts are normalised
    batches: list[str]
    covariates: dict[str, float]  # name -> mean
    coefficients: Matrix  # (batches + depth + covariates, genes)
    deviation: Vector  # (genes,)

    def levels(self, screen: Screen, rows: Index, block: Matrix) -> Matrix:
        """The scale of results: log1p of depth-normalised counts, or else the input's own."""
        if self.scale != "counts":
            return block
        return np.log1p(block / self._size(screen, rows)[:, None], dtype=np.float32)

    def standardised(self, screen: Screen, rows: Index, block: Matrix) -> Matrix:
        """block: (rows, genes), as in the input."""
        values = (
            self.levels(screen, rows, block) - self._terms(screen, rows) @ self.coefficients
        ) / self.deviation
        return (values if self.scale == "continuous" else values.clip(-CAP_SD, CAP_SD)).astype(np.float32)

    def _size(self, screen: Screen, rows: Index) -> Vector:
        return np.fmax(screen.cells["depth"].to_numpy(float)[rows], 1) / self.depth

    def _terms(self, screen: Screen, rows: Index) -> Matrix:
        """A batch that the fit never saw is taken as the mean of those that it did."""
        batch = pd.Index(self.batches).get_indexer(screen.cells["batch"].iloc[rows])[:, None]
        known = np.arange(len(self.batches))
        terms = [np.where(batch < 0, 1 / max(len(known), 1), batch == known)]
        if self.scale != "continuous":
            terms.append(np.log(self._size(screen, rows))[:, None])
        centred = screen.covariates.iloc[rows][list(self.covariates)] - pd.Series(
            self.covariates, dtype=float
        )
        return np.hstack([*terms, centred.fillna(0).to_numpy(float)], dtype=np.float32)


def fit_features(
    screen: Screen, genes: Index, rows: Index, block: Matrix, reference: Index, batched: bool
) -> Features:
    """Fit the terms on the `reference` rows of a sample, which should be free of perturbations.

    batched: whether the batches hold enough controls for their effects to be removed.
    """
    names = [screen.genes[gene] for gene in genes]
    pixels = Features(
        names, screen.scale, 1.0, [], {}, np.zeros((0, len(names)), "f"), np.ones(len(names), "f")
    )
    if screen.image:
        return pixels
    fitted = rows[reference]
    found = replace(
        pixels,
        depth=max(float(screen.cells["depth"].iloc[rows].median()), 1.0),
        batches=sorted(set(screen.cells["batch"].iloc[fitted])) if batched else [""],
        covariates=screen.covariates.iloc[fitted].mean().fillna(0).to_dict(),
    )
    levels, terms = found.levels(screen, rows, block), found._terms(screen, rows)
    coefficients = np.linalg.lstsq(terms[reference].astype(float), levels[reference])[0]
    deviation = (levels - terms @ coefficients).std(axis=0)
    if screen.scale != "continuous":
        return replace(found, coefficients=coefficients, deviation=np.maximum(deviation, LEAST_SD))
    varies = deviation > ROUNDING * np.abs(levels).max(axis=0)
    return replace(
        found,
        genes=list(compress(names, varies)),
        coefficients=coefficients[:, varies],
        deviation=deviation[varies],
    )
