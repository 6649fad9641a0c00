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
from crlflow.data.results.effects import FILE_NAME as EFFECTS
from crlflow.data.results.effects import StoredEffects
from crlflow.data.results.outputs import SUMMARY
from crlflow.data.results.workbook import FILE_NAME as WORKBOOK
from crlflow.data.results.workbook import write_workbook
from crlflow.data.results.writers import storable, write_csv, write_h5ad
from crlflow.tasks.activities import Activities
from crlflow.tasks.figures.catalogue import Catalogue, keep_figures
from crlflow.tasks.report.findings import findings, headline
from crlflow.tasks.report.page import cell_figures, write_page
from crlflow.tasks.report.study import Study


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
    tables = _write_tables(study, draft.files)
    _write_cells(study, stages.get("fit"), stages["activities"], draft.files / "cells.h5ad")
    catalogue = Catalogue(
        tables.get, StoredEffects(stages["effects"].files / EFFECTS), study.screen.scale, fdr
    )
    keep_figures(draft.files, kept := cell_figures(study))
    write_page(study, catalogue, kept, draft.files / "report.html")


def _write_tables(study: Study, folder: Path) -> dict[str, pd.DataFrame]:
    """The CSV files, the workbook, the graph, and the part of the summary that the results determine."""
    offered = {
        "perturbations": study.by_context(study.perturbations),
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
    }
    tables = {name: table for name, table in offered.items() if table is not None}
    for name, table in tables.items():
        write_csv(table, folder / f"{name}.csv")
    write_workbook(tables, folder / WORKBOOK)
    nx.write_graphml(_graph(study), folder / "graph.graphml")
    stated = findings(study)
    summary = {
        "input": asdict(study.screen.receipt),
        "headline": headline(study),
        "findings": {finding.topic: finding.statement for finding in stated},
        "trust": {finding.topic: finding.trust for finding in stated},
        "guarantee": study.fit.guarantee if study.fit else "" if study.fitted else None,
        "calibration": study.network.calibration if study.has_contexts else study.network.calibration[""],
        "misfit": study.misfit,
        "warnings": study.warnings,
        "methods": study.methods,
    }
    # JSON has no NaN or infinity, so they become null.
    (folder / SUMMARY).write_text(json.dumps(json.loads(json.dumps(summary), parse_constant=lambda _: None)))
    return tables


def _write_cells(study: Study, fit: Ref | None, activities: Ref, path: Path) -> None:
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
    write_h5ad(cells, path)


def _graph(study: Study) -> nx.DiGraph:
    network = nx.MultiDiGraph() if study.has_contexts else nx.DiGraph()
    for (name, members), family in zip(
        study.programs.grouping.members.items(), study.hierarchy["family"], strict=True
    ):
        members = list(study.effects.arms["perturbation"][members].unique())
        network.add_node(
            name, name=name, perturbations=" ".join(members), n_perturbations=len(members), family=family
        )
    for number, edge in enumerate(study.edges.to_dict("records")):
        # GraphML takes the key of a parallel edge for its identifier, which must be unique.
        network.add_edge(edge.pop("source"), edge.pop("target"), *[number] * study.has_contexts, **edge)
    return network
