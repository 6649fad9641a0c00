"""The edges of either run, and what the other says of each. To have missed an edge is no disagreement."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import stdtr

from crl_core.inference.rates import q_values
from crl_core.targets import aimed
from crlflow.tasks.comparison.names import paired
from crlflow.tasks.comparison.perturbations import SIDES, Screens

VERDICTS = ("contradicted", "both", "supported", "undecided", "untestable")
KEYS, WEIGHTS = ["source", "target", "context"], ["first_weight", "second_weight"]
COLUMNS = ["source", "target", "verdict", "found_in", *WEIGHTS]


def network_table(screens: Screens) -> pd.DataFrame:
    """Between genes. An edge of one run is looked up among the other's effects."""
    tables = [run.table("network.csv", *KEYS, "weight") for run in screens.runs]
    nodes = [list(dict.fromkeys([*table["source"], *table["target"]])) for table in tables]
    spelling = {nodes[1][b]: nodes[0][a] for a, b in paired(nodes[0], nodes[1]).T}
    for end in KEYS[:2]:
        tables[1][end] = tables[1][end].map(lambda name: spelling.get(name, name))
    table = _joined(screens, tables)

    arms: dict[tuple[str, str], list[int]] = {}
    for arm in screens.shared:
        source = aimed(screens.sides[0]["perturbation"][arm])[0].casefold()
        arms.setdefault((source, screens.arms["context"][arm]), []).append(arm)
    folded = {name.casefold(): at for at, name in enumerate(screens.gene_names)}
    exact = {name: at for at, name in enumerate(screens.gene_names)}
    # A source with two labels has an entry for each, and its edge the verdict that is most in its favour.
    looked_up = [
        (edge, arm, exact.get(target, folded[target.casefold()]))
        for edge, (source, target, context) in enumerate(table[KEYS].to_numpy())
        if target.casefold() in folded
        for arm in arms.get((source.casefold(), context), ())
    ]
    edge, arm, gene = np.array(looked_up, int).reshape(-1, 3).T
    (a, of_a), (b, of_b) = (
        run.entries(screens.arms[side].to_numpy()[arm], genes[gene])
        for run, side, genes in zip(screens.runs, SIDES, screens.genes, strict=True)
    )
    found_in, opposed = table["found_in"].to_numpy()[edge], screens.opposed.to_numpy(bool)[arm]
    own, other, error = np.where(found_in == "first", (a, b, of_b), (b, a, of_a))
    way = np.sign(own) * np.where(opposed, -1, 1)
    freedom = np.where(found_in == "first", screens.runs[1].freedom, screens.runs[0].freedom)
    p_value = np.where(found_in == "both", np.nan, stdtr(freedom, -way * other / error))
    differs = np.zeros(len(edge), bool)
    if found := screens.agreement:
        places = np.searchsorted(screens.shared, arm)
        differs = np.array([each in found.genes[at] for at, each in zip(places, gene, strict=True)], bool)
    tests = {
        "supported": q_values(p_value) <= screens.fdr,
        "contradicted": differs & ~opposed & (way * other < np.abs(own)),
        "undecided": ~np.isnan(own + other),
    }
    entries = pd.DataFrame({"edge": edge, "first_change": a, "second_change": b})
    entries["verdict"] = np.select(list(tests.values()), list(tests), "untestable")
    favour = entries["verdict"].map(["supported", "undecided", "contradicted", "untestable"].index)
    table = table.join(
        entries.iloc[np.argsort(favour, kind="stable")].drop_duplicates("edge").set_index("edge")
    )
    return _finished(screens, table, ["first_change", "second_change"])


def edge_table(screens: Screens, programs: pd.DataFrame) -> pd.DataFrame:
    """Between programs, in the names and signs of the first run wherever a program is matched."""
    matched = programs[programs["match"] == "matched"]
    name, sign = (dict(zip(matched["second"], matched[each], strict=True)) for each in ("first", "sign"))
    first, second = (run.table("edges.csv", *KEYS, "weight") for run in screens.runs)
    # Two programs of one name that are not matched must stay apart.
    taken = set(screens.runs[0].loadings)
    for end in KEYS[:2]:
        second["weight"] = second["weight"] * second[end].map(lambda each: sign.get(each, 1))
        second[end] = second[end].map(lambda each: name.get(each, each + " (second run)" * (each in taken)))
    table = _joined(screens, [first, second])
    compared = [context for context, own in screens.contexts.items() if None not in own]
    testable = table[KEYS[:2]].isin(set(matched["first"])).all(axis=1) & table["context"].isin(compared)
    return _finished(screens, table.assign(verdict=np.where(testable, "undecided", "untestable")), [])


def _joined(screens: Screens, tables: list[pd.DataFrame]) -> pd.DataFrame:
    def edges(side: int) -> Iterator[tuple[tuple[str, ...], float]]:
        for name, own in screens.contexts.items():
            for edge in tables[side][tables[side]["context"] == own[side]].itertuples():
                yield (edge.source, edge.target, name), edge.weight

    first, second = dict(edges(0)), dict(edges(1))
    rows = [
        (
            *key,
            first.get(key),
            second.get(key),
            SIDES[key in second] if (key in first) != (key in second) else "both",
        )
        for key in first | second
    ]
    return pd.DataFrame(rows, columns=[*KEYS, *WEIGHTS, "found_in"]).astype(dict.fromkeys(WEIGHTS, float))


def _finished(screens: Screens, table: pd.DataFrame, further: list[str]) -> pd.DataFrame:
    """`verdict` is so far that of an edge which one run alone calls."""
    opposite = table["first_weight"] * table["second_weight"] < 0
    cases = [opposite, table["found_in"] == "both", table["verdict"].isna()]
    table["verdict"] = np.select(
        cases, ["contradicted", "both", "untestable"], table["verdict"].astype(object)
    )
    table = table.sort_values("verdict", key=lambda verdicts: verdicts.map(VERDICTS.index), kind="stable")
    return table[[*COLUMNS, *further, *["context"] * any(screens.contexts)]].reset_index(drop=True)
