"""`crlflow bench norman`: Section 7.3.3 of Varici et al., with its edge from DUSP9 and its Table 13."""

from pathlib import Path

from crl_core.combinations.scoring import CEILING, OURS
from crl_core.errors import InputError
from crl_core.responders.fitting import ResponderFit
from crlflow.bench.runner import Bench, Figures, mean_and_error
from crlflow.bench.stages import Stages, analysed, evaluated
from crlflow.tasks.factors import Factors

# The paper's Table 12. It lists only these representatives of the groups of Zhang et al. (2023).
SUPER_NODES = (("OSR2",), ("TBX2",), ("DUSP9",), ("MAPK1", "ETS2"), ("COL2A1",), ("SET",), ("KLF1",))
SOURCE, TARGETS = "DUSP9", ("MAPK1", "ETS2")
RUNS = {
    "published, the paper's groups": {"variant": "published", "given": True},
    "refined, the paper's groups": {"variant": "refined", "given": True},
    "refined, learned groups": {"variant": "refined", "given": False},
}
# The paper's Table 13: the MMD of generated cells.
PAPER = {"singles": "0.057 ± 0.013", "pairs": "0.208 ± 0.036"}
VARIANTS = ("published", "refined")
# Each of our columns beside it: the figure of the singles, and the method and metric of the pairs.
COLUMNS = {
    "paper's estimate": ("mmd_published", OURS, "mmd_published"),
    "its floor": ("mmd_published_floor", CEILING, "mmd_published"),
    "unbiased": ("mmd_generated", OURS, "mmd"),
    "unbiased floor": ("mmd_floor", CEILING, "mmd"),
    "unbiased, controls": ("mmd_control", "no change", "mmd"),
}


def run(bench: Bench) -> None:
    if bench.path is None or bench.path.is_dir():
        raise InputError("Give your copy of the screen of Norman et al. (2019): crlflow bench norman FILE.")
    names = [name for name in RUNS if bench.wants(name)]
    found = bench.trials(dusp9_edge, [{"path": bench.path, **RUNS[name]} for name in names])
    bench.table(
        "The edge from DUSP9 to MAPK1 and ETS2, which the paper finds (Section 7.3.3)",
        [{"run": name, **figures["row"]} for name, figures in zip(names, found, strict=True)],
    )
    for name, figures in zip(names, found, strict=True):
        bench.note(f"{name.capitalize()}: {figures['verdict']}")
    if bench.wants("Table 13"):
        _generated_cells(bench)


def dusp9_edge(path: Path, variant: str, given: bool) -> Figures:
    groups = {gene: "/".join(genes) for genes in SUPER_NODES for gene in genes} if given else None
    with analysed(path, groups=groups, variant=variant) as run:
        genes, factors = run["factors"].load(Factors).loadings.shape
        row = {
            "genes": genes,
            "factors": factors,
            "programs": len(run.programs.names),
            "edges suggested": len(run.suggested),
            "edges called": len(run.graph.edges),
            **{f"{SOURCE} to {target}": _finding(run, target) for target in TARGETS},
        }
        return {"row": row, "verdict": run.graph.verdict}


def _finding(run: Stages, gene: str) -> str:
    """What became of the edge from DUSP9's program to the gene's."""
    home = run.program_of
    if missing := [name for name in (SOURCE, gene) if name not in home]:
        return f"no program for {' or '.join(missing)}"
    source, target = home[SOURCE], home[gene]
    if source == target:
        return "in one program"
    for edge in run.suggested:
        if {edge.source, edge.target} == {source, target}:
            way = "" if edge.source == source else "reversed, "
            return f"{way}weight {edge.weight:.2f}, {getattr(edge, 'reason', 'called')}"
    pair, fit = [run.programs.names.index(name) for name in (source, target)], run.fitted.fit
    if isinstance(fit, ResponderFit) and not fit.separable[pair].all():
        return "not identified: a blend of other programs"
    if isinstance(fit, ResponderFit) and fit.overlapping[*pair]:
        return "not identified: their effects overlap"
    return "not found"


def _generated_cells(bench: Bench) -> None:
    found = bench.trials(discrepancies, [{"path": bench.path, "variant": variant} for variant in VARIANTS])
    rows = []
    for kind, paper in PAPER.items():
        for variant, figures in zip(VARIANTS, found, strict=True):
            columns = zip(COLUMNS, figures[kind], strict=True)
            measured = {name: mean_and_error(values, 4) if values else "none" for name, values in columns}
            cells = f"{len(figures[kind][0])} {kind}"
            rows.append({"cells of": cells, "variant": variant, "paper": paper, **measured})
    bench.table("MMD of generated against held-out cells (Table 13)", rows)
    bench.note(
        "The paper's estimate is the biased one of Zhang et al. (2023), on 32 cells. It depends on the genes "
        "and their normalisation, so compare it with its floor, which is real cells against real cells."
    )


def discrepancies(path: Path, variant: str) -> Figures:
    """For singles and for pairs, a list of values for each of `COLUMNS`."""
    with evaluated(path, variant=variant) as run:
        singles = run.evaluation.singles.reindex(columns=[column for column, _, _ in COLUMNS.values()])
        pairs = [run.metric(method, metric).tolist() for _, method, metric in COLUMNS.values()]
    return {"singles": [singles[column].tolist() for column in singles], "pairs": pairs}
