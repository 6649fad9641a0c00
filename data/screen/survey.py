"""The one pass over all the values: totals, varying genes, copied cells, and whether the scale holds."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress

import numpy as np
import pandas as pd
from scipy import sparse

from crl_core.arrays import Block, Index, Mask, Vector
from crl_core.errors import InputError
from crl_core.preprocessing.assay import are_mitochondrial
from crl_core.preprocessing.normalisation import Scale, dense
from crl_core.progress import report
from crl_core.wording import listed
from crlflow.data.screen.scale import LOG_CEILING, read_logs
from crlflow.data.vocabulary import Logs

# Rounded logarithms of a few genes are all whole in a rare cell by chance; a lane of counts is many cells.
MOST_WHOLE_CELLS = 0.01
# Fewer genes than this cannot show that a column holds the sum of the others.
FEWEST_SUMMED = 5
# The first cells, from which the base of a logarithm is judged.
JUDGED_CELLS = 200
# Twins are copies when they are this many times as common within conditions as between them.
BEYOND_CHANCE = 10


@dataclass(frozen=True)
class Survey:
    total: Vector  # (cells,): of the values as they are stored
    molecules: Vector  # (cells,): the same, or that of the counts behind logarithms
    mito: Vector  # (cells,)
    detected: Index  # (cells,): genes that are not zero
    fingerprint: Vector  # (cells,): equal for cells with equal values
    varies: Mask  # (genes,)
    logs: Logs | None
    warnings: list[str]


def survey(
    blocks: Iterable[Block],
    cells: pd.Index,
    genes: list[str],
    labelled: Mask,
    scale: Scale,
    check_scale: bool,
    scale_is_given: bool,
) -> Survey:
    """Read every block once. Only the `labelled` cells decide whether a gene varies."""
    is_mito = are_mitochondrial(genes)
    sums, top = np.zeros((len(cells), 3)), np.zeros(len(cells))
    fractional, fractional_genes = np.zeros(len(cells), bool), np.zeros(len(genes), bool)
    detected, fingerprint = np.zeros(len(cells), int), np.zeros(len(cells))
    mixer = np.random.default_rng(0).random(len(genes))
    logs: Logs | None = None
    variation, start, warnings = _Variation(len(genes)), 0, []
    for block in blocks:
        rows = slice(start, start + block.shape[0])
        _check_values(block, cells[rows], genes, signed=not check_scale)
        # Picking columns reads every index, so the few genes that need a closer look are picked together.
        watched = np.flatnonzero(is_mito | ~variation.varies)
        part = block[:, watched]
        if start == 0 and scale == "log" and check_scale:
            logs = read_logs(dense(block[:JUDGED_CELLS]))
        counts = logs.undo(block) if logs and logs.counted else block
        mito = (part if counts is block else counts[:, watched]) @ is_mito[watched].astype(np.float32)
        sums[rows, 0], sums[rows, 1] = block.sum(axis=1), mito
        sums[rows, 2] = sums[rows, 0] if counts is block else counts.sum(axis=1)
        detected[rows], fingerprint[rows] = _signature(block, mixer)
        if check_scale:
            fractional[rows], top[rows] = _fractions(block, fractional_genes, scale)
        if start == 0 and scale == "counts":
            warnings += _totals_among_genes(block, sums[rows, 0], genes)
        variation.add(part, watched, labelled[rows] & ((sums[rows, 0] > 0) | (not check_scale)))
        start = rows.stop
        report("Reading cells", start, len(cells))
    if start != len(cells):
        raise InputError(f"The matrix has {start:,} rows for {len(cells):,} cells. Export the input again.")
    if check_scale:
        _check_scale(scale, cells, fractional, top, list(compress(genes, fractional_genes)), len(genes))
        if scale == "counts" and fractional.any():
            warnings.append(_fractional_counts(cells[fractional], scale_is_given))
    total, molecules = sums[:, 0], sums[:, 2]
    # A sum in single precision alone would be the same for some of a million different cells.
    fingerprint += np.pi * total
    mito = np.divide(sums[:, 1], molecules, out=np.zeros(len(cells)), where=(total > 0) & check_scale)
    return Survey(total, molecules, mito, detected, fingerprint, variation.varies, logs, warnings)


class _Variation:
    """Which genes differ anywhere from the first cell. Genes that have differed are not looked at again."""

    def __init__(self, n_genes: int) -> None:
        self.varies = np.zeros(n_genes, bool)
        self.first: np.ndarray | None = None

    def add(self, block: Block, genes: Index, counted: Mask) -> None:
        """block: the columns `genes`, which include all that have not differed yet."""
        if not counted.any() or not len(genes):
            return
        if self.first is None:
            self.first = dense(block[[int(counted.argmax())]])[0]
        part, first = block[counted], self.first[genes]
        if not isinstance(part, np.ndarray):
            self.varies[genes[part.indices[part.data != first[part.indices]]]] = True
            self.varies[genes] |= (first != 0) & (
                np.bincount(part.indices, minlength=len(first)) < part.shape[0]
            )
        else:
            self.varies[genes] |= (part != first).any(axis=0)


def _signature(block: Block, mixer: Vector) -> tuple[Index, Vector]:
    """Each cell's number of detected genes, and a random sum of its values."""
    if isinstance(block, np.ndarray):
        # BLAS sums rows in an order that depends on their place in the block.
        return np.count_nonzero(block, axis=1), np.einsum("cg,g->c", block, mixer)
    return np.diff(block.indptr if block.data.all() else (block != 0).indptr), block @ mixer.astype(
        block.dtype
    )


def _stored(block: Block) -> np.ndarray:
    return block if isinstance(block, np.ndarray) else block.data


def _check_values(block: Block, cells: pd.Index, genes: list[str], signed: bool) -> None:
    values = _stored(block)
    low, high = values.min(initial=0), values.max(initial=0)
    finite = np.isfinite(low) and np.isfinite(high)
    if finite and (signed or low >= 0):
        return
    entries = sparse.coo_array(block)
    at = int(np.argmax(entries.data < 0 if finite else ~np.isfinite(entries.data)))
    where = (
        f"{entries.data[at]:g} for the gene {genes[entries.col[at]]!r} in the cell {cells[entries.row[at]]!r}"
    )
    if finite:
        raise InputError(
            f"The matrix has the negative value {where}, which counts and log-normalised values cannot be. "
            "Supply the raw counts, or give --scale continuous to use the values as they are."
        )
    raise InputError(
        f"The matrix has NaN or infinite values, the first being {where}. Remove those cells or genes, or "
        "write 0 if they stand for nothing detected."
    )


def _fractions(block: Block, genes: Mask, scale: Scale) -> tuple[Mask, Vector]:
    """Which cells have a fractional value, and each one's largest value. Marks the `genes` that have one."""
    values = _stored(block)
    broken = values != np.rint(values)
    if scale == "counts" and not broken.any():
        return np.zeros(block.shape[0], bool), np.full(block.shape[0], np.inf)
    if isinstance(block, np.ndarray):
        genes |= broken.any(axis=0)
        return broken.any(axis=1), block.max(axis=1)
    genes[block.indices[broken]] = True
    filled = np.diff(block.indptr) > 0
    cells, top = np.zeros(block.shape[0], bool), np.zeros(block.shape[0])
    cells[filled] = np.logical_or.reduceat(broken, block.indptr[:-1][filled])
    top[filled] = np.maximum.reduceat(values, block.indptr[:-1][filled])
    return cells, top


def _check_scale(
    scale: Scale, cells: pd.Index, fractional: Mask, top: Vector, fractional_genes: list[str], n_genes: int
) -> None:
    """Refuse a matrix whose cells are not all on one scale."""
    whole = ~fractional & (top > 2)
    are_few = 2 * len(fractional_genes) < n_genes and len(fractional_genes) <= 20
    if scale == "counts" and fractional.any() and are_few:
        raise InputError(
            f"The matrix holds counts, but {listed(fractional_genes, 5)} have fractions, as in the cell "
            f"{cells[fractional][0]!r}. If they are columns of a table that are not genes, name them with "
            "--ignore. Otherwise supply the raw counts, or give --scale continuous."
        )
    if scale == "counts":
        mixed = fractional.any() and whole.any() and top[fractional].max() <= LOG_CEILING
    else:
        mixed = whole.mean() > MOST_WHOLE_CELLS or bool((top[whole] > LOG_CEILING).any())
    if mixed:
        raise InputError(
            f"The matrix mixes counts and logarithms: {int(fractional.sum()):,} cells have fractional "
            f"values, such as {cells[fractional][0]!r}, and the others whole counts, such as "
            f"{cells[whole][0]!r}. Join the parts again from their raw counts, or take one part with "
            "--where."
        )
    if scale == "log" and top.max() > LOG_CEILING:
        raise InputError(
            f"The cell {cells[top.argmax()]!r} has the value {top.max():g}, which is too large for a "
            "logarithm. Supply the raw counts, take the logged cells with --where, or give --scale "
            "continuous."
        )


def _fractional_counts(cells: pd.Index, scale_is_given: bool) -> str:
    """The warning about cells with fractions among counts, which pass only on the user's word."""
    if not scale_is_given:
        raise InputError(
            f"The matrix mixes counts and normalised values: {len(cells):,} cells have fractions, such as "
            f"{cells[0]!r}. Supply the raw counts of all cells, take one part with --where, or give --scale "
            "counts if these are corrected counts."
        )
    return f"{len(cells):,} cells have fractional values, which are used as counts. Raw counts are safer."


def _totals_among_genes(block: Block, totals: Vector, genes: list[str]) -> list[str]:
    """Warn of a gene that has at least half of every cell's counts, as a column of totals would."""
    if len(genes) < FEWEST_SUMMED:
        return []
    top = int(np.argmax(block.sum(axis=0)))
    if (2 * dense(block[:, [top]])[:, 0] < totals).any():
        return []
    return [
        f"{genes[top]!r} is read as a gene, but it exceeds all other genes together in every cell, as a "
        "total would. If it is a table's column of totals, name it with --depth or --ignore."
    ]


def copies(fingerprint: np.ndarray, detected: Index, condition: np.ndarray) -> Mask:
    """The later of cells that have the same values and condition, unless chance explains such twins.

    They arise when a file is joined to itself. Cells with few `detected` genes are often alike by chance, so
    each number of them is judged by itself.
    """
    cells = pd.DataFrame({"detected": detected, "print": fingerprint, "condition": condition})
    cells = cells[condition != ""]
    later = cells.duplicated()
    found = np.zeros(len(condition), bool)
    if later.any():
        alike, twins, everyone, together = (
            _pairs(cells, *columns) for columns in (["print"], ["print", "condition"], [], ["condition"])
        )
        chance = (alike - twins) / (everyone - together).clip(lower=1) * together
        found[cells.index] = later & cells["detected"].map(twins > BEYOND_CHANCE * chance)
    return found


def _pairs(cells: pd.DataFrame, *columns: str) -> pd.Series:
    """For each number of detected genes, the pairs of cells that agree in the `columns`."""
    sizes = cells.groupby(["detected", *columns]).size()
    return (sizes * (sizes - 1) / 2).groupby(level=0).sum()
