"""`crlflow bench interactions`: the test's error rate and power, and its types against published ones."""

from pathlib import Path

import anndata
import numpy as np
import pandas as pd

from crl_core.combinations.interactions import ADDITIVE
from crlflow.bench.additive import DESIGNS, additive_screen
from crlflow.bench.pairs import REAL, source
from crlflow.bench.runner import Bench, Figures
from crlflow.bench.stages import evaluated
from crlflow.data.simulated.screens import simulate_screen

SEEDS = {"quick": 1, "default": 20, "full": 100}
LEVELS = (0.01, 0.05)
PUBLISHED = {"potentiation": "synergy", "redundant": "redundancy", "suppressor": "suppression"}
# The published classes and the summary spell one gene differently.
ALIASES = {"RHOXF2BB+SET": "RHOXF2+SET"}
PARTNER, PAPALEXI_CONTROLS = "NOTHING", "non-targeting"


def run(bench: Bench) -> None:
    count = SEEDS[bench.size]
    trials = {name: bench.seeded(additive, count, design=name) for name in DESIGNS if bench.wants(name)}
    if bench.path and bench.wants("Papalexi"):
        for unit in ("cells", "guides"):
            trials[f"Papalexi, {unit} dealt"] = bench.seeded(dealt, count, folder=bench.path, unit=unit)
    bench.table("Pairs that add", [{"input": name, **_rates(each)} for name, each in trials.items()])
    if bench.wants("power"):
        bench.table(
            "Pairs of one program, in which the stronger holds", [bench.seeded(power, count).sum().to_dict()]
        )
    if bench.path is None:
        bench.note("For the rows on other people's data, give the folder of the public screens.")
    elif bench.wants("real"):
        found = bench.trial(norman, folder=bench.path)
        bench.table("Norman's published classes (rows) and our types", found["confusion"])
        bench.table("Norman (targets: half, 15, at most 1)", [found["row"]])
        bench.table(
            "Real screens", bench.trials(real, [{"folder": bench.path, "name": name} for name in REAL])
        )


def _rates(trials: pd.DataFrame) -> Figures:
    row = {
        f"screens with q under {level}": f"{(trials['least'] <= level).sum()} of {len(trials)}"
        for level in LEVELS
    }
    named = f"{trials['named'].sum()} of {trials['pairs'].sum()}"
    return row | {"pairs with a type": named, "coefficients covered": trials["covered"].mean()}


def _null_figures(table: pd.DataFrame) -> Figures:
    return {
        "pairs": len(table),
        "least": table["q_value"].min(),
        "named": int((table["type"] != ADDITIVE).sum()),
        "covered": np.mean([(table[f"low_{n}"] < 1) & (table[f"high_{n}"] > 1) for n in (1, 2)]),
    }


def additive(seed: int, design: str) -> Figures:
    screen, settings = additive_screen(seed, design)
    with evaluated(screen, **settings) as run:
        return _null_figures(run.evaluation.interactions)


def dealt(seed: int, folder: Path, unit: str) -> Figures:
    """Real noise: half of the controls become an inert partner, and half of each knockout its pair.

    unit: whether cells or whole guides are dealt. Guides of one gene differ in strength.
    """
    screen, rng = anndata.read_h5ad(folder / "papalexi2021.h5ad"), np.random.default_rng(seed)
    labels = screen.obs["perturbation"].astype(str)
    units = screen.obs["guide"].astype(str) if unit == "guides" else screen.obs_names.to_series()
    moved = units.groupby(labels).transform(lambda own: own.isin(rng.permutation(own.unique())[1::2]))
    partnered = (labels + f"+{PARTNER}").mask(labels == PAPALEXI_CONTROLS, PARTNER)
    screen.obs["perturbation"] = labels.mask(moved, partnered)
    # A pair's construct is a unit of its own.
    screen.obs["guide"] = screen.obs["guide"].astype(str) + np.where(moved, "b", "")
    with evaluated(screen, perturbation="perturbation", guide="guide") as run:
        return _null_figures(run.evaluation.interactions)


def power(seed: int) -> Figures:
    design = {"n_programs": 2, "n_active": 6, "n_pairs": 15, "edge_probability": 0.0, "responders": (1, 1)}
    screen = simulate_screen(seed, n_cells=200, n_genes=300, **design)
    with evaluated(screen) as run:
        table, program = run.evaluation.interactions, screen.uns["perturbations"]["program"]
    types = table["type"][program[table["single_1"]].to_numpy() == program[table["single_2"]].to_numpy()]
    others = table["type"].drop(types.index)
    return {
        "pairs": len(types),
        "called redundant": int((types == "redundancy").sum()),
        "other pairs": len(others),
        "called additive": int((others == ADDITIVE).sum()),
    }


def norman(folder: Path) -> Figures:
    """Beside the baseline of always naming the most common class."""
    published = pd.read_csv(folder / "norman2019_interactions.csv", index_col="combination")["kind"]
    with evaluated(source(folder, "Norman")) as run:
        ours = run.evaluation.interactions.set_index("combination")["type"]
    both = pd.DataFrame({"published": published.replace(PUBLISHED).rename(ALIASES), "ours": ours}).dropna()
    called = both["published"][both["ours"] == "synergy"]
    row = {
        "pairs": len(both),
        "agree": int((both["published"] == both["ours"]).sum()),
        "synergies named": int((called == "synergy").sum()),
        "suppressions called synergy": int((called == "suppression").sum()),
        "always the commonest class": int(both["published"].value_counts().max()),
    }
    return {
        "row": row,
        "confusion": pd.crosstab(both["published"], both["ours"]).reset_index().to_dict("records"),
    }


def real(folder: Path, name: str) -> Figures:
    with evaluated(source(folder, name), **REAL[name][2]) as run:
        table, fdr = run.evaluation.interactions, run.settings.fdr
    types = {kind: int(count) for kind, count in table["type"].value_counts().items()}
    return {"screen": name, "pairs": len(table), "significant": int((table["q_value"] <= fdr).sum()), **types}
