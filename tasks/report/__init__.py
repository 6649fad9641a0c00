"""The result files and the report, from every earlier stage."""

from dataclasses import dataclass
from pathlib import Path

from crlflow.data.cache.store import Draft, Ref
from crlflow.data.screen.record import Screen
from crlflow.tasks.combinations.scorecard import Evaluation
from crlflow.tasks.effects import Effects
from crlflow.tasks.extrapolate import Extrapolation
from crlflow.tasks.factors import Factors
from crlflow.tasks.fit import Fitted
from crlflow.tasks.graph import Graph
from crlflow.tasks.preprocess import Prepared
from crlflow.tasks.programs import Programs
from crlflow.tasks.report.files import write_cells, write_tables
from crlflow.tasks.report.page import write_page
from crlflow.tasks.report.study import Study
from crlflow.tasks.scores import Estimated
from crlflow.tasks.umap import Embedding


@dataclass(frozen=True)
class Report:
    """The stage's real output is its folder of files."""

    title: str


def run(
    draft: Draft,
    *,
    ingest: Ref,
    preprocess: Ref | None,
    effects: Ref,
    programs: Ref,
    factors: Ref | None,
    scores: Ref | None,
    fit: Ref | None,
    graph: Ref | None,
    umap: Ref | None,
    extrapolate: Ref,
    evaluate: Ref,
    gene_sets: Path | None,
    title: str,
    version: str,
    fdr: float,
    seed: int,
) -> Report:
    fitted = fit.load(Fitted) if fit else None
    study = Study(
        title=title,
        version=version,
        fdr=fdr,
        seed=seed,
        gene_sets=gene_sets,
        screen=ingest.load(Screen),
        prepared=preprocess.load(Prepared) if preprocess else None,
        effects=effects.load(Effects),
        programs=fitted.grouping if fitted and fitted.grouping else programs.load(Programs),
        factors=factors.load(Factors) if factors else None,
        scores=scores.load(Estimated) if scores else None,
        fitted=fitted,
        graph=graph.load(Graph) if graph else None,
        embedding=umap.load(Embedding) if umap else None,
        extrapolation=extrapolate.load(Extrapolation),
        evaluation=evaluate.load(Evaluation),
    )
    write_tables(study, draft.files)
    write_cells(study, fit, draft.files / "cells.h5ad")
    write_page(study, draft.files / "report.html")
    return Report(title)
