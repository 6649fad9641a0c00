"""The network of a screen of single cells."""

from crl_core.arrays import Vector
from crl_core.blocks import Store
from crl_core.effects.cells import gene_effects
from crl_core.network.building import Network, build_network
from crl_core.network.cells import NodeCells
from crl_core.network.guards import Loci
from crl_core.network.totals import Nodes, Totals
from crl_core.preprocessing.assay import Assay
from crl_core.preprocessing.preparation import Preparation


def network_of_cells(
    prepared: Preparation,
    store: Store,
    assay: Assay,
    fdr: float,
    seed: int,
    direction: int = 0,
    fractions: Vector | None = None,
    loci: Loci | None = None,
) -> Network:
    """store: the matrices of `prepared`. The rest is as in `build_network`."""
    singles = prepared.layout.singles
    cells = NodeCells(prepared, store, assay, Nodes.among(assay.genes, singles).genes, seed)
    totals = Totals.of(singles, gene_effects(prepared, store, assay), assay.genes, cells.levels())
    return build_network(
        totals,
        fdr,
        direction=direction,
        fractions=fractions,
        null_scores=cells.null_scores() if totals.tested.any() else (),
        agreement=cells.agreement,
        loci=loci,
    )
