"""`crlflow bench quality`: the verdict on public screens, as they are and spoiled in known ways."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from crl_core.errors import InputError
from crl_core.layout import CONTROL
from crl_core.preprocessing.assay import own_genes
from crlflow.bench.runner import Bench, Figures, how_many
from crlflow.bench.stages import analysed
from crlflow.tasks.ingest import open_matrix
from crlflow.tasks.quality import Quality
from crlflow.tasks.quality.measures import EFFECTS, FAIL, GUIDES, KNOCKDOWN, NOT_RUN, PASS, REPLICATES

SEEDS = {"quick": 1, "default": 3, "full": 20}
# The input, the settings that name further files, and the others.
SCREENS: dict[str, tuple[str, dict[str, str], dict[str, Any]]] = {
    "Papalexi": ("papalexi2021.h5ad", {}, {}),
    "Schraivogel": (
        "formats/schraivogel2020/gene_expression_counts.csv",
        {"labels": "formats/schraivogel2020/assignments_t5.csv"},
        {},
    ),
    "Norman": ("norman2019_singles.h5ad", {}, {}),
    "Frangieh, IFNg": ("frangieh2021.h5ad", {}, {"where": "condition=IFNg"}),
    "Gasperini": (
        "gasperini2019.h5ad",
        {"labels": "gasperini2019_guide_umis.csv.gz", "mapping": "gasperini2019_guides.csv"},
        {},
    ),
}
LABELS = ["perturbation", "guide"]


def shuffle(screen: AnnData, rng: np.random.Generator, one_batch: bool = False) -> AnnData:
    batch = screen.obs["batch"]
    rows = np.flatnonzero((batch == rng.choice(batch.unique())) | (not one_batch))
    for name, order in zip(LABELS, [rng.permutation(rows)] * 2, strict=True):
        screen.obs.iloc[rows, screen.obs.columns.get_loc(name)] = screen.obs[name].to_numpy()[order]
    return screen


def thin(screen: AnnData, rng: np.random.Generator, times: int) -> AnnData:
    before, screen.X.data = screen.X.sum(axis=1), rng.binomial(screen.X.data.astype(int), 1 / times)
    if "total_umi" in screen.obs:
        rest = (screen.obs["total_umi"] - before).astype(int)
        screen.obs["total_umi"] = screen.X.sum(axis=1) + rng.binomial(rest, 1 / times)
    return screen


def unassign(screen: AnnData, rng: np.random.Generator) -> AnnData:
    screen.obs.loc[rng.random(len(screen)) < 0.7, LABELS] = "unassigned"
    return screen


def starve(screen: AnnData, rng: np.random.Generator) -> AnnData:
    """Eight cells a guide, or 25 a target without guides. The controls and the largest target stay."""
    obs = screen.obs.iloc[rng.permutation(len(screen))]
    is_spared = obs["perturbation"].isin(
        [CONTROL, obs["perturbation"][obs["perturbation"] != CONTROL].mode()[0]]
    )
    return screen[
        obs.index[is_spared | (obs.groupby(LABELS).cumcount() < (8 if any(obs["guide"]) else 25))]
    ].copy()


def misdeal(screen: AnnData, rng: np.random.Generator) -> AnnData:
    aimed = screen.obs["perturbation"] != CONTROL
    targets = screen.obs["perturbation"][aimed].groupby(screen.obs["guide"]).first()
    dealt = pd.Series(rng.permutation(targets), targets.index)
    screen.obs.loc[aimed, "perturbation"] = screen.obs["guide"][aimed].map(dealt)
    return screen


def restore(screen: AnnData, rng: np.random.Generator) -> AnnData:
    """Each target's own gene gets the counts of random controls, and all else stays."""
    labels, counts = screen.obs["perturbation"].to_numpy(), screen.X.toarray()
    gene = own_genes(screen.var_names.tolist(), labels.tolist())
    donors = rng.choice(np.flatnonzero(labels == CONTROL), np.count_nonzero(gene >= 0))
    counts[gene >= 0, gene[gene >= 0]] = counts[donors, gene[gene >= 0]]
    screen.X = sparse.csr_array(counts)
    return screen


# Each with the check that should fail.
SPOILS: dict[str, tuple[Callable[[AnnData, np.random.Generator], AnnData], str]] = {
    "labels shuffled": (shuffle, EFFECTS),
    "a tenth of the depth": (partial(thin, times=10), "depth a cell"),
    "a fiftieth of the depth": (partial(thin, times=50), "depth a cell"),
    "70% unassigned": (unassign, "guide calling"),
    "8 cells a guide": (starve, "cells a guide"),
    "25 cells a target": (starve, "cells a target"),
    "guides dealt to wrong targets": (misdeal, GUIDES),
    "one batch's labels shuffled": (partial(shuffle, one_batch=True), REPLICATES),
    "no knockdown": (restore, KNOCKDOWN),
}


def run(bench: Bench) -> None:
    if bench.path is None:
        raise InputError("This benchmark needs the folder of the public screens.")
    names = list(filter(bench.wants, SCREENS))
    found = {name: bench.trial(judged, folder=bench.path, name=name) for name in names}
    checks = [check for own in found.values() for check in own["values"]]
    rows = [
        {"check": check} | {name: _shown(own, check) for name, own in found.items()}
        for check in dict.fromkeys(checks)
    ]
    bench.table(
        "Public screens", [*rows, {"check": "verdict"} | {n: own["verdict"] for n, own in found.items()}]
    )
    rows = []
    for spoil, (_, check) in SPOILS.items():
        rows.append({"spoiled by": spoil, "should fail": check})
        for name, own in found.items():
            has_guides = "cells a guide" not in own["not_run"]
            needs = {"guide calling": True, "cells a target": not has_guides}
            if needs.get(check, check not in own["not_run"]):
                trials = bench.seeded(judged, SEEDS[bench.size], folder=bench.path, name=name, spoil=spoil)
                values = trials["values"].map(lambda each, check=check: each[check])
                caught = how_many(trials["failed"].map(lambda failed, check=check: check in failed))
                rows[-1][name] = f"{caught} ({values.mean():.3g})"
    bench.table("Spoiled copies that failed the check, and its mean value", rows)


def _shown(found: Figures, check: str) -> str:
    verdict = FAIL if check in found["failed"] else NOT_RUN if check in found["not_run"] else PASS
    value = found["values"][check]
    return (
        verdict if verdict == NOT_RUN else f"{value:,.{0 if value % 1 == 0 or value > 1 else 2}f} {verdict}"
    )


def judged(folder: Path, name: str, spoil: str = "", seed: int = 0) -> Figures:
    path, files, settings = SCREENS[name]
    settings = settings | {key: folder / file for key, file in files.items()}
    mapping = pd.read_csv(settings.pop("mapping")) if "mapping" in settings else None
    with analysed(folder / path, "ingest" if spoil else "quality", mapping=mapping, **settings) as run:
        if not spoil:
            return _figures(run["quality"].load(Quality))
        cells = run.screen.cells
        # The cells with one guide, whose labels are simple to spoil.
        is_plain = cells["condition"].isin([CONTROL, *run.screen.singles]) & ~cells["guide"].str.contains(
            "|", regex=False
        )
        rows = np.flatnonzero(is_plain)
        obs = (
            cells.iloc[rows][["condition", "guide", "batch"]].astype(str).set_axis([*LABELS, "batch"], axis=1)
        )
        if run.screen.has_depth:
            obs["total_umi"] = cells["depth"]
        values = sparse.csr_array(open_matrix(run["ingest"], run.settings.inputs).take(rows))
        screen = AnnData(values, obs, pd.DataFrame(index=run.screen.genes))
    screen = SPOILS[spoil][0](screen, np.random.default_rng(seed))
    screen.obs = screen.obs.drop(columns=[column for column in ("guide", "batch") if not any(obs[column])])
    with analysed(screen, "quality", perturbation="perturbation") as run:
        return _figures(run["quality"].load(Quality))


def _figures(quality: Quality) -> Figures:
    return quality.summary | {"values": {name: float(each.value) for name, each in quality.measures.items()}}
