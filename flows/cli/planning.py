"""`crlflow power`: what the next screen needs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from crl_core.errors import InputError
from crlflow.cli.flags import Overwrite
from crlflow.cli.predictions import Directory

QUESTION, DESIGN = "What to find", "The next screen, where it differs from this one"


def _option(panel: str, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **more)


def power(
    directory: Directory,
    perturbations: Annotated[
        list[str] | None, _option(QUESTION, "Only this one. May be repeated.", "--perturbation")
    ] = None,
    genes: Annotated[
        list[str] | None,
        _option(QUESTION, "A change in this gene, by any --perturbation. May be repeated.", "--gene"),
    ] = None,
    edges: Annotated[
        list[str] | None,
        _option(QUESTION, "An edge between two genes. May be repeated.", "--edge", metavar="SOURCE,TARGET"),
    ] = None,
    effect: Annotated[
        float | None,
        _option(QUESTION, "A perturbation's effect, in standard deviations. Default: as found, or 0.5."),
    ] = None,
    change: Annotated[
        float | None, _option(QUESTION, "A gene's log2 fold change. Default: as found, or a halving.")
    ] = None,
    power: Annotated[float, _option(QUESTION, "The chance with which to find it.")] = 0.8,
    context: Annotated[str | None, _option(QUESTION, "The context to plan for. Default: each.")] = None,
    cells: Annotated[int | None, _option(DESIGN, "Cells for each perturbation.")] = None,
    budget: Annotated[int | None, _option(DESIGN, "Usable cells in all, in this screen's shares.")] = None,
    targets: Annotated[
        int | None, _option(DESIGN, "The number of perturbations that share the budget.")
    ] = None,
    controls: Annotated[int | None, _option(DESIGN, "Control cells.")] = None,
    guides: Annotated[int | None, _option(DESIGN, "Guides for each perturbation.")] = None,
    replicates: Annotated[int | None, _option(DESIGN, "Replicates, which share the cells.")] = None,
    out: Annotated[Path | None, typer.Option(help="A CSV file for the whole table.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Say how many cells, guides and replicates the next screen needs, and what a budget would find."""
    from crlflow.api.planning import write_plan
    from crlflow.api.result import Result

    pairs = [edge.split(",") for edge in edges or []]
    if any(len(pair) != 2 for pair in pairs):
        raise InputError("Give an --edge as two genes with a comma between them, such as IRF1,JAK2.")
    asked = {"perturbations": perturbations or [], "genes": genes or [], "edges": pairs, "context": context}
    sizes = {"effect": effect, "change": change, "power": power, "cells": cells, "budget": budget}
    counts = {"targets": targets, "controls": controls, "guides": guides, "replicates": replicates}
    print("\n".join(write_plan(Result(directory), out, overwrite, **asked, **sizes, **counts)))
