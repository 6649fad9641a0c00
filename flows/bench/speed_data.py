"""Screens of a million cells, written about as fast as a disk takes them.

Drawing 20,000 counts for each cell would take an hour. So the genes are cut into bands, each of which follows
one hidden factor, and a pool of counts is drawn once for every depth and level of a factor. A cell takes each
band from a pool row at its own depth and level. Cells stay independent, and the programs, their graph and the
perturbations are those of the reference simulation.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.io import sparse_dataset, write_elem
from scipy import optimize, sparse

from crl_core.arrays import Matrix, Vector
from crl_core.blocks import pieces
from crl_core.layout import CONTROL
from crl_core.simulation.counts import LOADING_SD, NEGATIVE_BINOMIAL_SHAPE
from crlflow.data.simulated.screens import simulate_screen

# Twenty factors in all, the most that the factor model keeps, and so its dearest case.
PROGRAMS, NUISANCE, BATCHES = 8, 12, 4
# The share of genes seen in a cell at rest. The factors raise it to one in eight: 2,500 of 20,000.
DENSITY = 0.122
# Standard deviations: of log rates between genes, and of a nuisance factor between batches.
BASE_SD, BATCH_SD = 1.8, 0.5
BANDS, MITOCHONDRIAL = 100, 13
DEPTHS = np.exp([-0.45, -0.15, 0.15, 0.45])
# A pool row for each of these levels of a factor, at each depth.
LEVELS = np.linspace(-5, 5, 2000)
# Rows by which a band may miss its level. Without it, cells at one level would be copies in that band.
JITTER = 20
WRITTEN_CELLS = 2000
# About the chunk that AnnData gets from h5py for 250 million values.
STORED_CHUNK = 2**15
# The busy screen's log base rates, as mean and spread, and the share of genes that a perturbation moves.
BUSY_RATES, BUSY_SHARE = (-3.2, 1.9), 0.02


@dataclass(frozen=True)
class Shape:
    """A screen's size. cells: of each perturbation."""

    perturbations: int
    active: int
    cells: int
    controls: int
    genes: int

    @property
    def n_cells(self) -> int:
        return self.perturbations * self.cells + self.controls


def write_screen(path: Path, shape: Shape, seed: int) -> None:
    """An uncompressed h5ad of CSR counts, with the truth in `uns` as `simulate` leaves it."""
    rng = np.random.default_rng(seed)
    design = simulate_screen(
        seed,
        n_programs=PROGRAMS,
        n_active=shape.active,
        n_inert=shape.perturbations - shape.active,
        n_cells=shape.cells,
        n_controls=shape.controls,
        n_batches=BATCHES,
        edge_probability=0.3,
        strength=(0.7, 1.3),
        n_genes=1,
    )
    batch = design.obs["batch"].cat.codes.to_numpy()
    nuisance = rng.normal(0, BATCH_SD, (BATCHES, NUISANCE))[batch] + rng.normal(size=(len(batch), NUISANCE))
    obs = design.obs[["perturbation", "batch"]]
    # Mitochondrial and targeted genes are extra work, so some genes that follow no factor get their names.
    targeted = design.uns["perturbations"].index[: shape.genes // 2]
    named = [*(f"MT-{gene}" for gene in range(MITOCHONDRIAL)), *targeted]
    var = pd.DataFrame(index=[f"G{gene}" for gene in range(shape.genes - len(named))] + named)
    blocks = _cells(np.hstack([design.obsm["latents"], nuisance]), shape.genes, rng)
    _write(path, AnnData(obs=obs, var=var, uns=design.uns), blocks)


def write_busy_screen(path: Path, shape: Shape, seed: int) -> None:
    """Poisson counts, in which every perturbation moves its own genes, each by `exp N(0, 1)`."""
    rng, number = np.random.default_rng(seed), np.arange(shape.perturbations)
    rates = np.tile(rng.lognormal(*BUSY_RATES, shape.genes), (shape.perturbations + 1, 1))
    rates[:-1] *= rng.lognormal(0, 1.0 * (rng.random(rates[:-1].shape) < BUSY_SHARE))
    label = rng.permutation(np.r_[np.repeat(number, shape.cells), np.full(shape.controls, -1)])
    truth = pd.DataFrame({"program": number}, [f"P{each}" for each in number])
    obs = pd.DataFrame({"perturbation": np.array([*truth.index, CONTROL])[label]}, dtype="category").rename(
        index=str
    )
    var = pd.DataFrame(index=[f"G{gene}" for gene in range(shape.genes)])
    counts = (
        rng.poisson(rates[label[rows]]).astype(np.float32) for rows in pieces(len(label), WRITTEN_CELLS)
    )
    _write(path, AnnData(obs=obs, var=var, uns={"perturbations": truth}), map(sparse.csr_array, counts))


def _write(path: Path, tables: AnnData, blocks: Iterator[sparse.csr_array]) -> None:
    tables.write_h5ad(unfinished := path.with_suffix(".unfinished"))
    with h5py.File(unfinished, "r+") as file:
        empty = sparse.csr_array((0, tables.n_vars), dtype=np.float32)
        write_elem(file, "X", empty, dataset_kwargs={"chunks": (STORED_CHUNK,), "indptr_dtype": np.int64})
        for block in blocks:
            sparse_dataset(file["X"]).append(block)
    unfinished.rename(path)


def _cells(factors: Matrix, n_genes: int, rng: np.random.Generator) -> Iterator[sparse.csr_array]:
    """Blocks of counts for cells with these `factors` (cells, factors). The later bands follow none."""
    pool, rows_a_band = _pool(n_genes, factors.shape[1], rng), len(DEPTHS) * len(LEVELS)
    for first in range(0, len(factors), WRITTEN_CELLS):
        driven = np.searchsorted(LEVELS, factors[first : first + WRITTEN_CELLS])
        level = rng.integers(len(LEVELS), size=(len(driven), BANDS))
        level[:, : driven.shape[1]] = driven + rng.integers(-JITTER, JITTER + 1, driven.shape)
        depth = rng.integers(len(DEPTHS), size=(len(driven), 1))
        rows = np.arange(BANDS) * rows_a_band + depth * len(LEVELS) + level.clip(0, len(LEVELS) - 1)
        bands = pool[rows.ravel()]
        yield sparse.csr_array((bands.data, bands.indices, bands.indptr[::BANDS]), (len(driven), n_genes))


def _pool(n_genes: int, n_factors: int, rng: np.random.Generator) -> sparse.csr_array:
    """Counts with a row for each band, depth and level: negative binomial under a factor, else Poisson."""
    base, parts = _base_rates(n_genes, rng), []
    depth, level = np.repeat(DEPTHS, len(LEVELS))[:, None], np.tile(LEVELS, len(DEPTHS))[:, None]
    for band, genes in enumerate(np.array_split(np.arange(n_genes), BANDS)):
        loadings = rng.normal(0, LOADING_SD, len(genes)) * (band < n_factors)
        mean = depth * base[genes] * np.exp(level * loadings)
        if band < n_factors:
            mean = rng.gamma(NEGATIVE_BINOMIAL_SHAPE, mean / NEGATIVE_BINOMIAL_SHAPE)
        parts.append(sparse.csr_array(rng.poisson(mean).astype(np.float32)))
    return sparse.block_diag(parts, format="csr")


def _base_rates(n_genes: int, rng: np.random.Generator) -> Vector:
    """Log-normal mean counts, scaled so that the share DENSITY of all counts is not zero."""
    rates = rng.lognormal(0, BASE_SD, n_genes)
    return rates * optimize.brentq(lambda scale: -np.expm1(-scale * rates).mean() - DENSITY, 1e-6, 1e3)
