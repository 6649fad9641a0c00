"""Stage `report`: the result files and the page, from every earlier stage."""

import json
from dataclasses import asdict
from pathlib import Path

import anndata
import networkx as nx
import numpy as np
import pandas as pd

from crlflow.data.cache.store import Draft, Ref
from crlflow.data.results.activities import add_activities
from crlflow.data.results.cell_programs import cell_programs
from crlflow.data.results.outputs import SUMMARY
from crlflow.data.results.pilot import save_pilot
from crlflow.data.results.workbook import FILE_NAME as WORKBOOK
from crlflow.data.results.workbook import write_workbook
from crlflow.data.results.writers import storable, write_csv, write_h5ad, write_long_csv
from crlflow.tasks.activities import Activities
from crlflow.tasks.figures.catalogue import Catalogue, keep_figures
from crlflow.tasks.power.plans import LIMITS
from crlflow.tasks.report.dictionary import dictionary, fields_of, run_words
from crlflow.tasks.report.findings import findings, headline
from crlflow.tasks.report.methods import FILE_NAME as METHODS
from crlflow.tasks.report.methods import methods
from crlflow.tasks.report.page import cell_figures, write_page
from crlflow.tasks.report.study import Study

CELL_PROGRAMS = "cell_programs"
PATHWAY = ["pathway", "pathway_direction"]


def run(
    draft: Draft,
    *,
    stages: dict[str, Ref],
    gene_sets: Path | None,
    title: str,
    version: str,
    fdr: float,
    seed: int,
) -> None:
    """Its whole output is its folder of files."""
    study = Study(stages, title, version, fdr, seed, gene_sets)
    tables, graph, folder = _tables(study), _graph(study), draft.files
    cells = _cells(study, stages.get("fit"), stages["activities"])
    write_h5ad(cells, folder / "cells.h5ad")
    nx.write_graphml(graph, folder / "graph.graphml")
    if study.planners:
        save_pilot(folder, study.effects.pilot)
    catalogue = Catalogue(tables.get, study.changes, study.screen.scale, fdr)
    words = run_words(study, catalogue.unit, cells.obsm.get("X_crl"))
    if not study.screen.summary:
        tables[CELL_PROGRAMS] = cell_programs(cells, study.has_contexts)
    annotated = [
        folder / "cells.h5ad",
        *(path for ref in stages.values() for path in sorted(ref.files.glob("*.h5ad"))),
    ]
    fields = {f"{name}.csv": list(table) for name, table in tables.items()}
    fields |= {path.name: list(fields_of(path)) for path in annotated} | {"graph.graphml": _attributes(graph)}
    tables["columns"] = dictionary(words, fields)
    for name, table in tables.items():
        (write_long_csv if name == CELL_PROGRAMS else write_csv)(table, folder / f"{name}.csv")
    write_workbook(tables, folder / WORKBOOK, long=[CELL_PROGRAMS])
    _write_summary(study, folder)
    keep_figures(folder, kept := cell_figures(study))
    write_page(study, catalogue, kept, words, folder / "report.html")


def _tables(study: Study) -> dict[str, pd.DataFrame]:
    """Under the names of their CSV files. Every column needs an entry in `words.py`."""
    offered = {
        # `context` is promised both as the last column and in its place. power.csv has the limits too.
        "perturbations": study.by_context(study.perturbations.drop(columns=LIMITS * study.has_contexts)),
        "genes": study.by_context(study.effects.genes),
        "programs": study.loadings,
        "memberships": study.by_context(study.programs.memberships),
        "hierarchy": study.hierarchy,
        "shared": study.shared,
        "edges": study.edges,
        "network": study.network.edges,
        "pairs": study.extrapolation.pairs,
        "evaluation": study.evaluation.table,
        "interactions": study.evaluation.interactions,
        "interaction_genes": study.evaluation.interaction_genes,
        "checks": study.by_context(study.checks),
        "guides": study.effects.guides,
        "contexts": study.effects.contexts,
        "enrichment": study.enrichment if study.gene_sets else None,
        "quality": study.quality.table,
        "power": study.plan,
    }
    return {name: table for name, table in offered.items() if table is not None}


def _write_summary(study: Study, folder: Path) -> None:
    """The part of it that the results determine, and the methods as a file to paste from."""
    stated, text = findings(study), methods(study).text
    (folder / METHODS).write_text(text + "\n", encoding="utf-8")
    summary = {
        "input": asdict(study.screen.receipt),
        "headline": headline(study),
        "findings": {finding.topic: finding.statement for finding in stated},
        "trust": {finding.topic: finding.trust for finding in stated},
        "guarantee": study.fit.guarantee if study.fit else "" if study.fitted else None,
        "calibration": study.network.calibration if study.has_contexts else study.network.calibration[""],
        "misfit": study.misfit,
        "warnings": study.warnings,
        "methods": text,
        "title": study.title,
        "quality": study.quality.summary,
    }
    # JSON has no NaN or infinity, so they become null.
    (folder / SUMMARY).write_text(json.dumps(json.loads(json.dumps(summary), parse_constant=lambda _: None)))


def _cells(study: Study, fit: Ref | None, activities: Ref) -> anndata.AnnData:
    """The input's `obs`, with each cell's condition, responder probability, latent values and activities."""
    obs = storable(study.screen.obs.set_axis(study.screen.cells.index))
    obs["crl_condition"] = pd.Categorical(study.conditions)
    if study.has_contexts:
        obs["crl_context"] = pd.Categorical(study.screen.cells["context"])
    cells = anndata.AnnData(obs=obs, uns={"programs": np.array(study.programs.names, dtype=object)})
    if fit is not None:
        modelled = (fit.path / "responder").exists()
        cells.obs["crl_responder"] = (
            fit.matrix("responder").read(slice(None))[:, 0] if modelled else np.float32("nan")
        )
        cells.obsm["X_crl"] = fit.matrix("latents").read(slice(None))
        if (fit.path / "noise").exists():
            cells.obsm["U_crl"] = fit.matrix("noise").read(slice(None))
    if study.embedding and study.embedding.given:
        cells.obsm["X_umap"] = study.screen.umap
    if len(table := activities.load(Activities).table):
        add_activities(cells, table, activities.matrix("activities").read(slice(None)))
    return cells


def _graph(study: Study) -> nx.DiGraph:
    network = nx.MultiDiGraph() if study.has_contexts else nx.DiGraph()
    for (name, members), family in zip(
        study.programs.grouping.members.items(), study.hierarchy["family"], strict=True
    ):
        members = list(study.effects.arms["perturbation"][members].unique())
        network.add_node(
            name, name=name, perturbations=" ".join(members), n_perturbations=len(members), family=family
        )
        if name in study.pathways:
            network.nodes[name].update(study.hierarchy.set_index("program").loc[name, PATHWAY].to_dict())
    for number, edge in enumerate(study.edges.to_dict("records")):
        # GraphML takes the key of a parallel edge for its identifier, which must be unique.
        network.add_edge(edge.pop("source"), edge.pop("target"), *[number] * study.has_contexts, **edge)
    return network


def _attributes(graph: nx.DiGraph) -> list[str]:
    tables = {"node": graph.nodes.values(), "edge": graph.edges.values()}
    return list(
        dict.fromkeys(f"{kind}/{key}" for kind, rows in tables.items() for row in rows for key in row)
    )
