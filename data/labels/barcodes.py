"""Matching the cells of a second file to the cells of the matrix."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from crl_core.arrays import Index
from crl_core.errors import InputError
from crl_core.wording import listed

# Two lanes share a few per cent of their barcodes by chance, and a lane's own calls cover most of it.
LEAST_MATCHED = 1 / 3
WELL_SUFFIX = re.compile(r"(?<=[ACGT]{8})[-.]\d+$")


def loose_name(name: str) -> str:
    """A cell's name without the number of its GEM well, and with the dots that R puts for hyphens."""
    return WELL_SUFFIX.sub("", name).replace("-", ".")


def match_cells(cells: pd.Index, others: pd.Index, what: Path | str) -> Index:
    """The position in `others`, which are unique, of each of `cells`; -1 for a cell that is not there."""
    if cells.has_duplicates:
        raise InputError(
            f"Cannot match {what} to the matrix, where cell names repeat: "
            f"{listed(cells[cells.duplicated()], 3)}. Give each lane as an input of its own, with a "
            "--labels file for each, or make the names unique."
        )
    if len(others) and all(names.str.isdecimal().all() for names in (cells, others)):
        ours, theirs = min(map(int, cells)), min(map(int, others))
        if {ours, theirs} == {0, 1}:
            raise InputError(
                f"The matrix numbers its cells from {ours} and {what} from {theirs}, so the labels could be "
                "off by one. Name the cells in both, or remove the numbers to match them row for row."
            )
    positions = others.get_indexer(cells)
    if (positions < 0).all():
        positions = _respelt(cells, others)
    if (matched := int((positions >= 0).sum())) < max(1, LEAST_MATCHED * min(len(cells), len(others))):
        raise InputError(
            f"Only {matched:,} of the {len(others):,} cells in {what} are among the {len(cells):,} of the "
            f"matrix. It has {listed(others, 3)}, and the matrix has {listed(cells, 3)}. Check that both "
            "come from the same lane and spell the cells alike."
        )
    return positions


def _respelt(cells: pd.Index, others: pd.Index) -> Index:
    """Match despite dots for hyphens, or a suffix that one side lacks. Another suffix is another lane."""
    ours, theirs = cells.str.replace("-", "."), others.str.replace("-", ".")
    wells = [
        {match[0] if (match := WELL_SUFFIX.search(name)) else "" for name in side} for side in (ours, theirs)
    ]
    if {""} in wells and all(len(side) == 1 for side in wells):
        ours, theirs = ours.map(loose_name), theirs.map(loose_name)
    return theirs.get_indexer(ours) if ours.is_unique and theirs.is_unique else np.full(len(cells), -1)


def unique_names(names: list[str]) -> list[str]:
    """Number the second and later uses of a name, as AnnData does: A, A-1, A-2."""
    taken, last, unique = set(names), dict[str, int](), []
    for name in names:
        spelt = name
        while name in last and spelt in taken:
            last[name] += 1
            spelt = f"{name}-{last[name]}"
        last.setdefault(name, 0)
        taken.add(spelt)
        unique.append(spelt)
    return unique
