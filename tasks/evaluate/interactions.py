"""The tables of the measured combinations' interactions, and of the genes that depart."""

import numpy as np
import pandas as pd

from crl_core.combinations.interactions import ADDITIVE, distances_from_sum, find_interactions
from crl_core.combinations.measured import Measured
from crl_core.combinations.predictor import MOST_MEMBERS
from crl_core.network.unreplicated import FEWEST_ROWS
from crlflow.data.results.model import Model
from crlflow.data.vocabulary import Screen

DESCRIBED = ["combination", "n_cells", "departure", "noise", "scale", "kind"]
TESTED = ["q_value", "type", "dominant", "relative_departure", "n_genes", "genes", "confirmed"]
OF_MEMBER = ("single", "coefficient", "low", "high")
GENE_COLUMNS = ["combination", "gene", "additive", "measured", "q_value"]
NAMED_GENES = 10
METHOD = (
    "Each combination was tested for a departure from the sum of its singles, on the genes that it does not "
    "target, and typed by a regression on them (Norman et al. 2019) that allows for their sampling "
    "noise."
)
GUESSED = (
    "The summary lacks variances or cell counts, so the types of interaction rest on a guess at its noise, "
    f"and are leads. Only a small q_value confirms one, and that takes {FEWEST_ROWS} measured combinations. "
    "Give the cells for a stronger test."
)


def columns(screen: Screen) -> list[str]:
    """Those of interactions.csv: four for each member of the screen's largest combination."""
    most = max([2, *map(len, screen.combinations.values())]) if not screen.crowded else 2
    members = [f"{name}_{place + 1}" for place in range(min(most, MOST_MEMBERS)) for name in OF_MEMBER]
    return [*DESCRIBED, *TESTED, *members]


def tables(
    model: Model, labels: list[str], measured: Measured, header: list[str], fdr: float
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """interactions.csv, with the columns of `header`, and interaction_genes.csv."""
    genes, means, rows, departing = np.array(model.genes), measured.means, [], []
    additive = measured.singles.values[0] + measured.singles.added(measured.members)
    for number, found in enumerate(find_interactions(model.predictor, measured, fdr)):
        names, own = [model.singles[member] for member in measured.members[number]], found.genes
        dominant = "" if found.dominant is None else names[found.dominant]
        tested = (
            found.q_value,
            found.type,
            dominant,
            found.relative,
            len(own),
            " ".join(genes[own[:NAMED_GENES]]),
        )
        members = [
            each for name, ends in zip(names, found.coefficients, strict=True) for each in (name, *ends)
        ]
        rows.append(
            dict(zip(header[len(DESCRIBED) :], [*tested, found.q_value <= fdr, *members], strict=False))
        )
        values = labels[number], genes[own], additive[number, own], means.values[number, own], found.gene_q
        departing.append(pd.DataFrame(dict(zip(GENE_COLUMNS, values, strict=True))))
    described = vars(
        distances_from_sum(model.predictor, measured, [row["type"] not in (ADDITIVE, "") for row in rows])
    )
    cells = np.nan if means.cells is None else means.cells
    table = pd.DataFrame(rows).assign(combination=labels, n_cells=cells, **described).reindex(columns=header)
    table = table.sort_values("departure", ascending=False, kind="stable")
    return table.reset_index(drop=True), pd.concat([departing[row] for row in table.index], ignore_index=True)
