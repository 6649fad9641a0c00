"""A finished analysis, as Python sees it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from crl_core.errors import InputError
from crlflow.data.readers.lockless import explaining_locks
from crlflow.data.results.outputs import read_summary

if TYPE_CHECKING:
    from anndata import AnnData
    from pandas import DataFrame


# Why a run of this release may lack a file.
LACKING = {
    "contexts.csv": "Run the analysis with --context.",
    "enrichment.csv": "Run the analysis with --gene-sets.",
}


def _table(name: str, *names: str) -> "cached_property[DataFrame]":
    """names: its only columns of text, if the others are named by the user."""

    def read(result: "Result") -> "DataFrame":
        from crlflow.data.results.writers import NAME_COLUMNS, read_csv

        return read_csv(result._file(name), names or NAME_COLUMNS)

    return cached_property(read)


class Result:
    """The results in a folder. Each file is read when it is first asked for."""

    perturbations = _table("perturbations.csv")
    genes = _table("genes.csv")
    programs = _table("programs.csv", "gene")
    memberships = _table("memberships.csv")
    hierarchy = _table("hierarchy.csv")
    edges = _table("edges.csv")
    network = _table("network.csv")
    pairs = _table("pairs.csv")
    evaluation = _table("evaluation.csv")
    interactions = _table("interactions.csv")
    interaction_genes = _table("interaction_genes.csv")
    checks = _table("checks.csv")
    guides = _table("guides.csv")
    contexts = _table("contexts.csv")
    enrichment = _table("enrichment.csv")
    quality = _table("quality.csv")
    cell_programs = _table("cell_programs.csv", "cell", "condition", "context")
    columns = _table("columns.csv")

    def __init__(self, directory: Path | str) -> None:
        self.directory = Path(directory).expanduser().absolute()
        self.summary: dict[str, Any] = read_summary(self.directory)

    def __repr__(self) -> str:
        trust = self.summary["trust"]
        lines = [
            f"{statement} {trust[topic]}"
            if topic in ("quality", "network", "graph", "interactions", "predictions")
            else statement
            for topic, statement in self.summary["findings"].items()
        ]
        cautions = [f"Warning: {line}" for line in (*self.summary["misfit"], *self.summary["warnings"])]
        return "\n".join([*lines, *cautions, f"Report: {self.report}"])

    def _repr_html_(self) -> str:
        """The summary that Jupyter shows. Its class keeps dollars from being read as mathematics."""
        summary, cell = self.summary, '<td style="text-align:left;vertical-align:top">'
        rows = [
            f"<tr>{cell}<b>{topic.capitalize()}</b></td>{cell}{escape(statement)}<br>"
            f"<small>{escape(summary['trust'][topic])}</small></td></tr>"
            for topic, statement in summary["findings"].items()
        ]
        rows += [
            f"<tr>{cell}<b>Warning</b></td>{cell}{escape(line)}</td></tr>"
            for line in (*summary["misfit"], *summary["warnings"])
        ]
        report = f"<p>Report: <code>{escape(str(self.report))}</code></p>"
        return f'<div class="tex2jax_ignore mathjax_ignore"><table>{"".join(rows)}</table>{report}</div>'

    @property
    def report(self) -> Path:
        return self.directory / "report.html"

    @property
    def methods(self) -> str:
        """The paragraph for a paper, and its references."""
        return self.summary["methods"]

    @cached_property
    def cells(self) -> "AnnData":
        return self._annotated("cells.h5ad")

    @cached_property
    def effects(self) -> "AnnData":
        return self._annotated("effects.h5ad")

    def _annotated(self, name: str) -> "AnnData":
        import anndata

        with explaining_locks(self.directory):
            return anndata.read_h5ad(self._file(name))

    def annotate(self, adata: "AnnData") -> None:
        """Write each cell's activities, condition, responder probability and latent values into `adata`.

        Cells are matched by name, and one that was not in the run gets NaN.
        """
        from crlflow.api.annotation import annotate

        # Read afresh, since the user may have changed `cells`.
        annotate(adata, self._annotated("cells.h5ad"), self.summary["input"]["n_cells"])

    def transform(
        self,
        adata: "AnnData | Path | str",
        *,
        layer: str | None = None,
        scale: Literal["counts", "log"] | None = None,
        depth: str | None = None,
    ) -> "AnnData":
        """The activities of any cells, as a new AnnData with their `obs`. They need no labels or controls."""
        from crlflow.api.scoring import transform

        self._check_unchanged()
        return transform(self.directory, adata, layer=layer, scale=scale, depth=depth)

    def predict(
        self,
        combinations: str | Sequence[str] = (),
        *,
        all_pairs: bool = False,
        cells: int = 100,
        counts: bool = False,
        seed: int = 0,
        device: str = "auto",
        context: str | None = None,
    ) -> "AnnData":
        """Predict combinations such as "A+B" or ["A+B", "A+C"], or with `cells=0` their means."""
        from crlflow.api.prediction import predict

        self._check_unchanged()
        options = {"all_pairs": all_pairs, "cells": cells, "counts": counts, "seed": seed, "device": device}
        return predict(self.directory, combinations, context=context, **options)

    def power(
        self,
        perturbations: str | Sequence[str] = (),
        genes: str | Sequence[str] = (),
        edges: Sequence[tuple[str, str]] = (),
        **options: float | str | None,
    ) -> "DataFrame":
        """What the next screen needs to find these, and its chances. Without arguments, power.csv.

        options: effect, change, power, context, cells, budget, targets, controls, guides and replicates, as
        the flags of `crlflow power`.
        """
        from crlflow.api.planning import plan

        self._check_unchanged()
        return plan(self, perturbations=perturbations, genes=genes, edges=edges, **options).table

    def counterfactual(
        self,
        values: Mapping[str, float],
        *,
        input: Path | str | None = None,
        cells: str | Sequence[str] = (),
    ) -> "AnnData":
        """What cells or images would have been with CLIMB's factors held at `values`, as in `X_crl`.

        They are those of the run, or of the file `input`; `cells` names some of them.
        """
        from crlflow.api.counterfactuals import counterfactuals

        self._check_unchanged()
        names = [cells] if isinstance(cells, str) else list(cells)
        return counterfactuals(self.directory, values, None if input is None else Path(input), names)

    def _file(self, name: str) -> Path:
        self._check_unchanged()
        # A file of the user's own may have the name of one that this run did not write.
        if name not in self.summary["files"] or not (self.directory / name).exists():
            remedy = LACKING.get(name, "Run the analysis again to write it.")
            if name == "cell_programs.csv" and self.summary["input"]["summary"]:
                remedy = "A condition summary has no cells."
            raise InputError(f"{self.directory} has no {name}. {remedy}")
        return self.directory / name

    def _check_unchanged(self) -> None:
        if read_summary(self.directory)["key"] != self.summary["key"]:
            raise InputError(f"Another run has replaced the results in {self.directory}. Open them again.")
