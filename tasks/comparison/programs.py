"""matched_programs.csv: each program of either run, with its match in the other."""

import numpy as np
import pandas as pd

from crl_core.preprocessing.assay import own_genes
from crl_core.programs.matching import match_programs
from crlflow.tasks.comparison.names import paired
from crlflow.tasks.comparison.perturbations import Screens

COLUMNS = ["first", "second", "match", "similarity", "sign", "q_value", "basis", "perturbations", "nearest"]


def program_table(screens: Screens) -> tuple[pd.DataFrame, pd.DataFrame]:
    """With the signed cosine of every pair."""
    a, b = (run.loadings for run in screens.runs)
    genes, names = paired(list(a.index), list(b.index)), (list(a), list(b))
    if not (genes.size and all(names)):
        alone = [{COLUMNS[side]: name, "match": "none"} for side in (0, 1) for name in names[side]]
        return pd.DataFrame(alone, columns=COLUMNS), pd.DataFrame()

    first, second = screens.sides
    members = first["perturbation"].groupby([first["program"], second["program"]]).unique().to_dict()
    shared = np.array([[(one, other) in members for other in b] for one in a])
    own_only = np.outer(*(run.loadings.columns.isin(run.own_gene_programs) for run in screens.runs))
    loadings = a.to_numpy()[genes[0]], b.to_numpy()[genes[1]]
    own = own_genes(list(a.index[genes[0]]), list(first["perturbation"].fillna("")), screens.scale)
    aimed = np.zeros(loadings[0].shape, bool), np.zeros(loadings[1].shape, bool)
    for each, run, side in zip(aimed, screens.runs, screens.sides, strict=True):
        program = run.loadings.columns.get_indexer(side["program"])
        is_member = (own >= 0) & (program >= 0)
        each[own[is_member], program[is_member]] = True
    found = match_programs(*loadings, shared, own_only, aimed, screens.fdr)
    size, rows = np.abs(found.similarity), []
    for match, pairs in (("matched", found.pairs), ("part", found.parts)):
        for at in map(tuple, pairs):
            pair = names[0][at[0]], names[1][at[1]]
            basis = "own gene" if own_only[at] else "genes" if found.by_genes[at] else "perturbations"
            figures = size[at], np.copysign(1, found.similarity[at]), found.q_value[at]
            rows.append((*pair, match, *figures, basis, " ".join(members.get(pair, ())), None))
    table = pd.DataFrame(rows, columns=COLUMNS).to_dict("records")
    for side, sizes in enumerate((size, size.T)):
        taken = {row[side] for row in rows}
        table += [
            {
                COLUMNS[side]: name,
                "match": "none",
                "similarity": row.max(),
                "nearest": names[1 - side][row.argmax()],
            }
            for name, row in zip(names[side], sizes, strict=True)
            if name not in taken
        ]
    return pd.DataFrame(table, columns=COLUMNS).astype({"sign": "Int64"}), pd.DataFrame(
        found.similarity, *names
    )
