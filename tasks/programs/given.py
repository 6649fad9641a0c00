"""The user's own grouping, under the screen's spellings."""

import re
from collections import Counter
from pathlib import Path

from crl_core.errors import InputError
from crl_core.programs.grouping import GENE_COLUMN
from crl_core.wording import listed
from crlflow.data.readers.tables import read_groups


def given_groups(path: Path, singles: list[str], active: list[str]) -> tuple[dict[str, str], list[str]]:
    """Each perturbation's program, in the file's order, and warnings of what does not match."""
    program = _respelled(path, singles)
    known, effective = set(singles), set(active)
    if not known & program.keys():
        raise InputError(
            f"{path.name} names none of this screen's perturbations. It has {listed(program)}; "
            f"the screen has {listed(singles)}."
        )
    if GENE_COLUMN in program.values():
        raise InputError(
            f"{path.name} has a program called {GENE_COLUMN!r}, a column of the results. Rename it."
        )
    problems = {
        "are not among the perturbations tested": [single for single in program if single not in known],
        "have no detectable effect, and so no program": [s for s in program if s in known - effective],
        "have an effect but no group, and so no program": [s for s in active if s not in program],
    }
    warnings = [f"Under --groups, these {what}: {listed(who)}." for what, who in problems.items() if who]
    return program, warnings


def _respelled(path: Path, singles: list[str]) -> dict[str, str]:
    """The file's programs under the screen's own spellings, wherever a name can mean only one of them."""
    alike = Counter(map(_folded, singles))
    spelling = {_folded(single): single for single in singles if alike[_folded(single)] == 1}
    programs: dict[str, str] = {}
    for name, program in read_groups(path).items():
        single = spelling.get(_folded(name), name)
        if programs.setdefault(single, program) != program:
            raise InputError(
                f"{path.name} spells {single!r} in two ways, with the programs {programs[single]!r} and "
                f"{program!r}. Keep one of them."
            )
    return programs


def _folded(name: str) -> str:
    """Without letter case, and with one separator for all: R writes NKX2-5 as NKX2.5."""
    return re.sub(r"[\s_.]", "-", name.casefold())
