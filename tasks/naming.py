"""Readable names for programs."""

from collections.abc import Sequence

# Names longer than this crowd a graph's nodes.
LONGEST_NAME = 24
MOST_NAMED = 3
# programs.csv has a column of this name beside one for each program.
GENE_COLUMN = "gene"


def name_programs(members: Sequence[Sequence[str]]) -> list[str]:
    """Name each program after its first members, which should be its strongest.

    >>> name_programs([["JAK2", "IFNGR1", "IFNGR2", "STAT1"], ["SMAD4"]])
    ['JAK2/IFNGR1/IFNGR2 (+1)', 'SMAD4']
    """
    names: list[str] = []
    for perturbations in members:
        shown = min(len(perturbations), MOST_NAMED)
        while shown > 1 and len("/".join(perturbations[:shown])) > LONGEST_NAME:
            shown -= 1
        name = "/".join(perturbations[:shown])
        if len(perturbations) > shown:
            name += f" (+{len(perturbations) - shown})"
        while name in (GENE_COLUMN, *names):
            name += " program"
        names.append(name)
    return names
