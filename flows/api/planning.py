"""What the next screen needs, for `Result.power` and `crlflow power`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import pandas as pd
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from crl_core.effects.noise import Noise
from crl_core.errors import InputError
from crl_core.layout import MIN_CELLS
from crl_core.network.totals import Nodes
from crl_core.power.planning import Choice
from crlflow.api.names import named
from crlflow.data.results.effects import FILE_NAME as EFFECTS
from crlflow.data.results.effects import StoredEffects
from crlflow.data.results.outputs import RESULT_FILES
from crlflow.data.results.ownership import REMEDY, check_not_input, check_writable, replacing
from crlflow.data.results.pilot import load_pilot
from crlflow.data.results.writers import write_csv
from crlflow.tasks.contexts import naming, stacked
from crlflow.tasks.power import wording
from crlflow.tasks.power.plans import POWER, Planner

if TYPE_CHECKING:
    from crlflow.api.result import Result

# Beyond any screen. They keep every figure within a float's range.
MOST_CELLS, MOST_CHANGE = 10**9, 20
Names = Annotated[list[str], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]


class Request(BaseModel):
    """The arguments of `Result.power`."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    perturbations: Names = []
    genes: Names = []
    edges: list[tuple[str, str]] = []
    effect: float | None = Field(None, gt=0, le=1000)
    change: float | None = None
    power: float = Field(POWER, ge=0.1, le=0.99)
    cells: int | None = Field(None, ge=MIN_CELLS, le=MOST_CELLS)
    controls: int | None = Field(None, ge=2, le=MOST_CELLS)
    guides: int | None = Field(None, ge=1, le=100)
    replicates: int | None = Field(None, ge=2, le=1000)
    budget: int | None = Field(None, ge=4, le=MOST_CELLS)
    targets: int | None = Field(None, ge=1, le=10**6)
    context: str | None = None


@dataclass(frozen=True)
class Plan:
    """table: as in power.csv. lines: the same in words."""

    table: pd.DataFrame
    lines: list[str]


def plan(result: "Result", **arguments: object) -> Plan:
    request, stored = _request(arguments), load_pilot(result.directory)
    effects, contexts = StoredEffects(result.directory / EFFECTS), list(stored.pilots)
    if request.context is not None:
        contexts = [named(request.context, filter(None, contexts), "context")]
    total, tables, lines = sum(stored.budgets[name] for name in contexts), {}, []
    for name in contexts:
        with naming(name):
            choice = _choice(
                request, stored.pilots[name].noise, stored.budgets[name] / total, stored.continuous
            )
            planner = Planner(stored, effects, name, choice, request.power)
            tables[name] = pd.concat(list(_rows(result, planner, request)), ignore_index=True)
        lines += wording.of_plan(planner, tables[name], bool(request.effect or request.change))
    return Plan(stacked(tables), [*lines, wording.ASSUMPTIONS])


def write_plan(result: "Result", out: Path | None, overwrite: bool, **arguments: object) -> list[str]:
    """A CSV file has no room for a seal, so none is replaced unasked."""
    if out:
        check_writable(out.absolute().parent, "--out")
        check_not_input([out], [result.directory / name for name in RESULT_FILES])
        if out.is_dir() or out.suffix.lower() != ".csv":
            raise InputError(f"--out takes a file that ends in .csv, and {out} is none.")
        if out.exists() and not overwrite:
            raise InputError(f"{out} exists. {REMEDY}")
    found = plan(result, **arguments)
    if out:
        with replacing(out.absolute()) as draft:
            write_csv(found.table, draft)
    return [*found.lines, *[f"Table: {out}"] * bool(out)]


def _request(arguments: dict[str, object]) -> Request:
    try:
        request = Request.model_validate(arguments)
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "extra_forbidden":
            raise InputError(
                f"power takes no {first['loc'][0]}. It takes {', '.join(Request.model_fields)}."
            ) from None
        raise InputError(f"--{first['loc'][0]} cannot be {first['input']!r}. {first['msg']}.") from None
    if request.cells and request.budget:
        raise InputError("Give --cells for each perturbation or a --budget for all, not both.")
    if request.targets and not request.budget:
        raise InputError("--targets shares out a --budget. Give that too.")
    if request.change == 0:
        raise InputError("--change cannot be 0.")
    if request.effect and (request.genes or request.edges):
        raise InputError("--effect is a perturbation's. For a gene or an edge, give --change.")
    return request


def _choice(request: Request, noise: Noise, share: float, continuous: bool) -> Choice:
    """share: this context's, of the budget."""
    is_bulk, of_genes = noise.borrowed is not None, request.genes or request.edges
    if is_bulk and (request.cells or (request.replicates and request.budget)):
        raise InputError("These are bulk samples. Give --replicates for each, or a --budget for all.")
    if request.guides and noise.guides is None:
        raise InputError(wording.unlearned("guides"))
    if request.replicates and noise.replicates is None and not is_bulk:
        raise InputError(wording.unlearned("replicates"))
    if request.effect and not noise.tests:
        raise InputError("Without single cells, an effect is sought as a change in one gene. Give --change.")
    if request.change and noise.tests and not of_genes:
        raise InputError("--change is for a --gene or an --edge. For a perturbation, give --effect.")
    if not continuous and abs(request.change or 0) > MOST_CHANGE:
        raise InputError(f"--change is a log2 fold change of at most {MOST_CHANGE}: -1 is a halving.")
    if request.controls and np.isnan(noise.n_controls):
        raise InputError("The input has no rows of controls. Leave out --controls.")
    if request.controls and noise.tests and request.controls < MIN_CELLS:
        raise InputError(f"A test takes {MIN_CELLS} --controls or more.")
    budget = request.budget and request.budget * share
    if request.controls and budget and request.controls >= budget:
        raise InputError("--controls would take the whole --budget.")
    cells = request.replicates if is_bulk else request.cells
    return Choice(cells, request.controls, request.guides, request.replicates, budget, request.targets)


def _rows(result: "Result", planner: Planner, request: Request) -> Iterator[pd.DataFrame]:
    names = list(
        dict.fromkeys(named(name, planner.arms.index, "perturbation") for name in request.perturbations)
    )
    for gene in dict.fromkeys(_gene(planner, name) for name in request.genes):
        for name in names or [None]:  # type: ignore[list-item]
            yield planner.change(planner.gene(name, gene), name, request.change)
    for source, target in request.edges:
        yield _edge(result, planner, source, _gene(planner, target), request.change)
    if not request.genes and (names or not request.edges):
        table = planner.perturbations(request.effect or request.change)
        yield table.set_index(table["perturbation"]).loc[names] if names else table


def _gene(planner: Planner, name: str) -> int:
    gene = planner.effects.genes.get_loc(named(name, planner.effects.genes, "measured gene"))
    if np.isnan(planner.pilot.noise.sd[gene]):
        raise InputError(f"{name!r} has too few counts to be tested, so more of the same would not show it.")
    return gene


def _edge(result: "Result", planner: Planner, source: str, gene: int, change: float | None) -> pd.DataFrame:
    """By the perturbation of the source that shows it best."""
    labels, target = planner.arms.index, planner.effects.genes[gene]
    nodes = Nodes.among(list(planner.effects.genes), list(labels))
    source = nodes.names[nodes.of[labels.get_loc(source)]] if source in labels else source
    source = named(source, np.array(nodes.names, object)[np.unique(nodes.of)], "perturbed gene")
    if source == target:
        raise InputError(f"An edge joins two genes. For the change in {source!r} itself, use --gene.")
    edges, calibration = result.network, result.summary["calibration"]
    if planner.context:
        edges, calibration = edges[edges["context"] == planner.context], calibration[planner.context]
    called = bool(((edges["source"] == source) & (edges["target"] == target)).any())
    rows = [
        planner.change(planner.edge(label, gene, calibration["widening"]), label, change, called)
        for label in labels[nodes.of == nodes.names.index(source)]
    ]
    return pd.concat(rows).sort_values("chance", ascending=False, kind="stable").head(1)
