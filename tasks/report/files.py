"""The result files other than the page."""

import dataclasses
import json
from pathlib import Path

import anndata
import networkx as nx
import numpy as np
import pandas as pd

from crlflow.data.cache.store import Ref
from crlflow.data.results.outputs import SUMMARY, write_h5ad
from crlflow.data.results.spreadsheets import write_csv
from crlflow.data.screen.annotations import storable
from crlflow.tasks.report.findings import findings, headline
from crlflow.tasks.report.study import Study


def write_tables(study: Study, folder: Path) -> None:
    """The CSV files, the graph, and the part of the summary that the results determine."""
    tables = {
        "perturbations": study.perturbations,
        "genes": study.effects.genes,
        "programs": study.loadings,
        "edges": study.edges,
        "pairs": study.extrapolation.pairs,
        "evaluation": study.evaluation.table,
        "interactions": study.evaluation.interactions,
        "checks": study.checks,
    } | ({"enrichment": study.enrichment} if study.gene_sets else {})
    for name, table in tables.items():
        write_csv(table, folder / f"{name}.csv")
    nx.write_graphml(_network(study), folder / "graph.graphml")
    stated = findings(study)
    summary = {
        "input": dataclasses.asdict(study.screen.receipt),
        "headline": headline(study),
        "findings": {finding.topic: finding.statement for finding in stated},
        "trust": {finding.topic: finding.trust for finding in stated},
        "guarantee": study.fitted.guarantee if study.fitted else None,
        "misfit": study.fitted.misfit if study.fitted else [],
        "warnings": study.warnings,
        "methods": study.methods,
    }
    # JSON has no NaN or infinity, so they become null.
    (folder / SUMMARY).write_text(json.dumps(json.loads(json.dumps(summary), parse_constant=lambda _: None)))


def write_cells(study: Study, fit: Ref | None, path: Path) -> None:
    """The input's `obs`, with each cell's condition, latent values and probability of having responded."""
    obs = storable(study.screen.obs.set_axis(study.screen.cells.index))
    obs["crl_condition"] = pd.Categorical(study.conditions)
    cells = anndata.AnnData(obs=obs, uns={"programs": np.array(study.programs.names, dtype=object)})
    if fit is not None:
        modelled = (fit.path / "responder").exists()
        cells.obs["crl_responder"] = (
            fit.matrix("responder").read(slice(None))[:, 0] if modelled else np.float32("nan")
        )
        cells.obsm["X_crl"] = fit.matrix("latents").read(slice(None))
        if (fit.path / "noise").exists():
            cells.obsm["U_crl"] = fit.matrix("noise").read(slice(None))
    write_h5ad(cells, path)


def _network(study: Study) -> nx.DiGraph:
    network = nx.DiGraph()
    for name in study.programs.names:
        members = [member for member, program in study.program_of.items() if program == name]
        network.add_node(name, name=name, perturbations=" ".join(members), n_perturbations=len(members))
    for edge in study.edges.to_dict("records"):
        network.add_edge(edge.pop("source"), edge.pop("target"), **edge)
    return network
