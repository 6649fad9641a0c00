"""Section 7.3.3 of Varici et al. on the Norman screen: is there an edge from DUSP9 to MAPK1/ETS2?"""

from pathlib import Path
from typing import Any

from crl_core.errors import InputError
from crl_core.responders.fitting import ResponderFit
from crlflow.bench.runner import Bench
from crlflow.bench.screens import graphed
from crlflow.bench.table13 import run as run_table_13
from crlflow.data.cache.store import Ref
from crlflow.tasks.factors import Factors
from crlflow.tasks.fit import Fitted
from crlflow.tasks.graph import Graph
from crlflow.tasks.programs import Programs

# The paper's Table 12. It lists only these representatives of the groups of Zhang et al. (2023).
SUPER_NODES = (("OSR2",), ("TBX2",), ("DUSP9",), ("MAPK1", "ETS2"), ("COL2A1",), ("SET",), ("KLF1",))
SOURCE, TARGETS = "DUSP9", ("MAPK1", "ETS2")
RUNS = {
    "published, the paper's groups": {"variant": "published", "given": True},
    "refined, the paper's groups": {"variant": "refined", "given": True},
    "refined, learned groups": {"variant": "refined", "given": False},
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
        run_table_13(bench)


def dusp9_edge(path: Path, variant: str, given: bool) -> dict[str, Any]:
    groups = {gene: "/".join(genes) for genes in SUPER_NODES for gene in genes} if given else None
    with graphed(path, groups, variant=variant) as refs:
        graph, programs = refs["graph"].load(Graph), refs["programs"].load(Programs)
        genes, factors = refs["factors"].load(Factors).loadings.shape
        row = {
            "genes": genes,
            "factors": factors,
            "programs": len(programs.names),
            "edges suggested": len(graph.edges) + len(graph.rejected),
            "edges called": len(graph.edges),
            **{f"{SOURCE} to {target}": _finding(refs, target) for target in TARGETS},
        }
    return {"row": row, "verdict": graph.verdict}


def _finding(refs: dict[str, Ref], gene: str) -> str:
    """What became of the edge from DUSP9's program to the gene's."""
    programs, graph, fitted = (
        refs["programs"].load(Programs),
        refs["graph"].load(Graph),
        refs["fit"].load(Fitted),
    )
    home = programs.members.set_index("perturbation")["program"]
    if missing := [name for name in (SOURCE, gene) if name not in home]:
        return f"no program for {' or '.join(missing)}"
    source, target = home[SOURCE], home[gene]
    if source == target:
        return "in one program"
    for edge in [*graph.edges.itertuples(), *graph.rejected.itertuples()]:
        if {edge.source, edge.target} == {source, target}:
            way = "" if edge.source == source else "reversed, "
            return f"{way}weight {edge.weight:.2f}, {getattr(edge, 'reason', 'called')}"
    pair = [programs.names.index(source), programs.names.index(target)]
    if isinstance(fitted.fit, ResponderFit) and not fitted.fit.separable[pair].all():
        return "not identified: a blend of other programs"
    if isinstance(fitted.fit, ResponderFit) and fitted.fit.overlapping[*pair]:
        return "not identified: their effects overlap"
    return "not found"
