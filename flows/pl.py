"""The report's figures in Matplotlib. Each function takes a `Result` or its folder, and scanpy's options:

ax: the axes to draw on, in place of a new figure.
show: whether to show the figure. By default it is shown unless `ax` is given. If not, the axes are returned.
save: True writes a PDF named after the figure into `figures/`. A string such as ".png" or "_v2.svg" is
    added to that name, and a path with a folder is used as it is.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict, Unpack

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from crl_core.arrays import Index
from crl_core.errors import InputError
from crl_core.wording import listed
from crlflow.api import plotting
from crlflow.api.names import named
from crlflow.api.plotting import Plots
from crlflow.api.result import Result
from crlflow.tasks.figures.drawing import draw, inches
from crlflow.tasks.figures.effects import MOST_ROWS
from crlflow.tasks.figures.spec import Figure

__all__ = [
    "cells", "compare", "contexts", "errors", "graph", "heatmap", "interactions", "network", "pictures",
    "predicted", "program", "similarity", "volcano",
]  # fmt: skip

Source = Result | Path | str
Names = str | Sequence[str] | None


class Options(TypedDict, total=False):
    ax: Axes | None
    show: bool | None
    save: bool | str | Path | None


def volcano(
    result: Source, perturbation: str, *, context: str | None = None, **options: Unpack[Options]
) -> Axes | None:
    """Each gene's change against the evidence for it. Without tests, the largest changes."""
    plots = Plots(result)
    return _finish(plots.effects.volcano(_row(plots, perturbation, context)), **options)


def compare(
    result: Source, first: str, second: str, *, context: str | None = None, **options: Unpack[Options]
) -> Axes | None:
    """Two perturbations, gene by gene."""
    plots = Plots(result)
    return _finish(
        plots.effects.comparison(*(_row(plots, name, context) for name in (first, second))), **options
    )


def heatmap(
    result: Source,
    perturbations: Names = None,
    genes: Names = None,
    *,
    context: str | None = None,
    **options: Unpack[Options],
) -> Axes | None:
    """Perturbations by genes, clustered. By default the strongest, and their clearest genes."""
    plots = Plots(result)
    known = plots.effects.effects.genes
    columns = (
        known.get_indexer([named(gene, known, "gene") for gene in _names(genes)]) if _names(genes) else None
    )
    return _finish(
        plots.effects.heatmap(_rows(plots, perturbations, context), columns),
        "no perturbation with an effect",
        **options,
    )


def similarity(
    result: Source, perturbations: Names = None, *, context: str | None = None, **options: Unpack[Options]
) -> Axes | None:
    """How alike the perturbations act, clustered."""
    plots = Plots(result)
    return _finish(
        plots.effects.similarity(_rows(plots, perturbations, context)),
        "no two perturbations to compare",
        **options,
    )


def contexts(
    result: Source, perturbation: str | None = None, between: Names = None, **options: Unpack[Options]
) -> Axes | None:
    """Each perturbation's effect in each context, or one's changes `between` two of them."""
    plots = Plots(result)
    if (differences := plots.catalogue.table("contexts")) is None:
        raise InputError("This run has no contexts. Run the analysis with --context.")
    if perturbation is None:
        return _finish(plots.effects.contexts(differences), **options)
    rows = [_row(plots, perturbation, each) for each in _names(between)] or plots.measured(perturbation)[:2]
    return _finish(
        plots.effects.comparison(*rows) if len(rows) == 2 else None,
        "no two such contexts to compare",
        **options,
    )


def network(
    result: Source, gene: str | None = None, *, context: str | None = None, **options: Unpack[Options]
) -> Axes | None:
    """The network between genes, or one gene's neighbourhood."""
    return _finish(
        _graph(Plots(result), "network", "network", gene, context), "no edge between genes", **options
    )


def graph(
    result: Source, program: str | None = None, *, context: str | None = None, **options: Unpack[Options]
) -> Axes | None:
    """The graph of programs, or one program's neighbourhood."""
    return _finish(
        _graph(Plots(result), "graph", "edges", program, context), "no edge between programs", **options
    )


def program(result: Source, name: str, **options: Unpack[Options]) -> Axes | None:
    """The genes that rise and fall most with a program."""
    figures = Plots(result).catalogue.programs()
    return _finish(figures[named(name, figures, "program")], **options)


def interactions(result: Source, **options: Unpack[Options]) -> Axes | None:
    """The measured pairs by their singles' coefficients, with their types."""
    return _finish(
        Plots(result).catalogue.interactions(), "no measured pair with clear coefficients", **options
    )


def errors(result: Source, **options: Unpack[Options]) -> Axes | None:
    """The predictions' error beside that of the baselines."""
    return _finish(Plots(result).catalogue.errors(), "no measured combination", **options)


def cells(result: Source, **options: Unpack[Options]) -> Axes | None:
    """The map of the cells."""
    return _finish(Plots(result).kept().get("cells"), "no map of cells", **options)


def predicted(result: Source, combination: str, **options: Unpack[Options]) -> Axes | None:
    """Measured and predicted cells of one of the combinations that the report draws."""
    return _finish(_kept(Plots(result), "predicted-", combination, "drawn combination"), **options)


def pictures(result: Source, name: str, **options: Unpack[Options]) -> Axes | None:
    """One of the grids of pictures that a method for images adds, such as "reconstructions"."""
    return _finish(_kept(Plots(result), "pictures-", name, "pictures"), **options)


def _names(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else [] if names is None else list(names)


def _rows(plots: Plots, perturbations: Names, context: str | None) -> Index | None:
    if _names(perturbations):
        return plots.rows(_names(perturbations), context)
    if context is None:
        return None
    ranked = plots.effects.ranked
    return ranked[np.isin(ranked, plots.rows(plots.effects.effects.obs["perturbation"].unique(), context))][
        :MOST_ROWS
    ]


def _row(plots: Plots, perturbation: str, context: str | None) -> int:
    if len(rows := plots.measured(perturbation, context)) > 1:
        raise InputError(f"Give a context: {listed(plots.effects.effects.obs['context'].iloc[rows])}.")
    return rows[0]


def _graph(plots: Plots, name: str, table: str, node: str | None, context: str | None) -> Figure | None:
    if node is not None and (edges := plots.catalogue.table(table)) is not None:
        node = named(node, [*edges["source"], *edges["target"]], "edge at")
    figures = plots.catalogue.graphs(name, node)
    if context is not None:
        return figures[named(context, filter(None, figures), "such edge in the context")]
    if len(figures) > 1:
        raise InputError(f"Give a context: {listed(figures)}.")
    return next(iter(figures.values()), None)


def _kept(plots: Plots, prefix: str, name: str, what: str) -> Figure:
    figures = {
        each.removeprefix(prefix): figure for each, figure in plots.kept().items() if each.startswith(prefix)
    }
    return figures[named(name, figures, what)]


def _finish(
    figure: Figure | None,
    lacking: str = "",
    *,
    ax: Axes | None = None,
    show: bool | None = None,
    save: bool | str | Path | None = None,
) -> Axes | None:
    if figure is None:
        raise InputError(f"There is nothing to draw: this run has {lacking}.")
    show, ax = ax is None if show is None else show, ax or plt.subplots(figsize=inches(figure))[1]
    draw(figure, ax)
    if save:
        text = "" if save is True else os.fspath(save)
        is_whole = isinstance(save, Path) or "/" in text
        path = (
            Path(text).expanduser() if is_whole else Path("figures", plotting.file_name(figure.name) + text)
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        has_format = path.suffix[1:].lower() in ax.figure.canvas.get_supported_filetypes()
        plotting.save(ax.figure.figure, path if has_format else path.with_name(f"{path.name}.pdf"))
    if show:
        plt.show()
    return None if show else ax
