"""The genes of the programs that get no fit, and of the shared responses."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from crl_core.arrays import Index, Matrix
from crl_core.blocks import Store
from crl_core.preprocessing.normalisation import group_means
from crl_core.preprocessing.preparation import Preparation
from crl_core.programs.grouping import GENE_COLUMN
from crl_core.programs.loadings import regress_changes
from crl_core.programs.profiles import Profiles
from crl_core.programs.structure import Structure
from crlflow.data.vocabulary import Screen


@dataclass(frozen=True)
class Genes:
    """The tables have `gene`, then a column for each.

    loadings: of a summary's programs all, as mean changes. Of cells those that are not modelled, in the unit
    of the fold changes for one standard deviation. shared: what each shared response does under a typical
    active perturbation.
    readout: (components, programs), from a cell's components to its values on the former.
    """

    loadings: pd.DataFrame
    shared: pd.DataFrame
    readout: Matrix


def of_cells(
    screen: Screen, prepared: Preparation, store: Store, profiles: Profiles, found: Structure
) -> Genes:
    first = len(found.modelled.names)
    rows = pd.Index(prepared.layout.singles).get_indexer(profiles.perturbations)
    program, further = found.parts.program[:, 0] - first, found.axes[first:]
    shaping = np.flatnonzero((program >= 0) & found.shaping)
    along = np.einsum("id,id->i", found.signatures.shift[shaping], further[program[shaping]])
    own = sparse.csr_array((along, (shaping, program[shaping])), (len(rows), len(further)))
    to_singles = sparse.eye_array(len(prepared.layout.singles), format="csr")[:, rows]
    genes = [screen.genes[gene] for gene in prepared.genes]
    loadings, shared = (
        regress_changes(prepared, store, sparse.csr_array(to_singles @ shifts))
        for shifts in (own, found.shared)
    )
    loadings -= shared @ (found.shared.T @ own) / np.maximum((own**2).sum(axis=0), np.finfo(float).tiny)
    table = _table(genes, loadings, found.grouping.names[first:])
    return Genes(table, _shared(genes, shared, found), found.readout(profiles))


def of_changes(screen: Screen, changes: Matrix, rows: Index, profiles: Profiles, found: Structure) -> Genes:
    """changes: (singles, genes), of which the `rows` are those of the profiles."""
    grouping, own = found.grouping, changes[rows]
    shared = np.linalg.lstsq(found.shared, own)[0] if found.shared.size else np.empty((0, own.shape[1]))
    members = pd.Index(profiles.perturbations).get_indexer(grouping.perturbations)
    signed = grouping.sign[:, None] * (own[members] - found.shared[members] @ shared)
    means = group_means(signed, grouping.program) if len(members) else signed
    table = _table(screen.genes, means.T.astype(changes.dtype), grouping.names)
    return Genes(table, _shared(screen.genes, shared.T, found), np.empty((0, 0)))


def _shared(genes: list[str], loadings: Matrix, found: Structure) -> pd.DataFrame:
    loadings = loadings * np.linalg.norm(found.shared, axis=0) / np.sqrt(max(len(found.shared), 1))
    return _table(genes, loadings, [f"shared_{number + 1}" for number in range(loadings.shape[1])])


def _table(genes: list[str], values: Matrix, names: list[str]) -> pd.DataFrame:
    return pd.DataFrame({GENE_COLUMN: np.array(genes, object)}).join(pd.DataFrame(values, columns=names))
