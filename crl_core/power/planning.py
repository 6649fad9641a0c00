"""From a question to the design that it needs, and from a budget to the effects that it would show."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from crl_core.arrays import Index, Matrix, Vector
from crl_core.effects.noise import Noise
from crl_core.layout import MIN_CELLS
from crl_core.power.designs import Design
from crl_core.power.questions import Question, testable

# The numbers of cells, or of bulk samples, for each perturbation between which an answer is interpolated.
CELLS, SAMPLES = np.geomspace(MIN_CELLS, 20_000, 22), np.array([2, 3, 4, 5, 6, 8, 11, 15, 22, 32, 50.0])
# The same for the sizes of effects, as multiples of the one that is sought.
SIZES = np.geomspace(2.0**-9, 2.0**7, 65)
# Guides, and replicates, are added until they bring at most this share of the variance that cells bring.
MOST_FROM_UNITS = 0.5


@dataclass(frozen=True)
class Choice:
    """What is fixed of the next screen. All else follows the pilot.

    cells, guides, replicates: for each perturbation. budget: all cells, in the pilot's shares.
    targets: the number of perturbations that share the budget.
    """

    cells: float | None = None
    controls: float | None = None
    guides: float | None = None
    replicates: float | None = None
    budget: float | None = None
    targets: float | None = None


@dataclass(frozen=True)
class Needs:
    """For each row of a question; NaN where no size is enough, or the pilot does not show it."""

    cells: Vector
    controls: Vector
    guides: Vector
    replicates: Vector


def planned(noise: Noise, choice: Choice, total: float) -> Design:
    """total: the pilot's own budget."""
    design = Design.of(noise)
    if choice.cells:
        design = _even(noise, choice.cells)
    elif choice.budget:
        design = design.scaled(choice.budget / total)
        # Controls that are fixed take their cells from the perturbations, or leave them some.
        rest = choice.budget - np.nan_to_num(design.n_controls)
        left = choice.budget - choice.controls if choice.controls else rest
        fewer = len(noise.n_cells) / (choice.targets or len(noise.n_cells))
        design = replace(design, n_cells=design.n_cells * left / rest * fewer)
    return _fixed(design, choice)


def needs(question: Question, chances: Callable[[Design], Vector], choice: Choice, power: float) -> Needs:
    """The fewest cells with which the `chances` of the question's rows reach `power`."""
    noise, rows = question.pilot.noise, question.rows
    sizes, worth = CELLS if noise.borrowed is None else SAMPLES, _cells_worth(noise, question.genes)
    designs = [_fixed(_spread(_even(noise, size), worth), choice) for size in sizes]
    cells = _rounded_up(reaching(sizes, np.column_stack([chances(each) for each in designs]), power))
    every = np.full(len(noise.n_cells), np.nan)
    every[rows] = cells
    design = _fixed(_spread(replace(Design.of(noise), n_cells=every), worth), choice)
    guides, replicates = (
        np.where(np.isnan(cells), np.nan, np.nan if each is None else each[rows])
        for each in (design.guides, design.replicates)
    )
    controls = choice.controls + 0 * cells if choice.controls else np.ceil(_controls(noise, cells))
    return Needs(cells, controls, guides, replicates)


def smallest(question: Question, design: Design, sought: float, power: float) -> Vector:
    """For each row, the least effect with the sign of `sought` that is called with the chance `power`."""
    chances = (
        question.sized(design, sought * SIZES) * testable(question.pilot, design, question.rows)[:, None]
    )
    return sought * reaching(SIZES, chances, power)


def reaching(sizes: Vector, chances: Matrix, power: float) -> Vector:
    """Where each row of `chances` first reaches `power`, between the logarithms of `sizes`; NaN if never.

    >>> reaching(np.array([1, 4.0]), np.array([[0.6, 1], [0.9, 1], [0, 0.5]]), 0.8).tolist()
    [2.0, 1.0, nan]
    """
    rows, after = np.arange(len(chances)), np.argmax(chances >= power, axis=1)
    before = np.maximum(after - 1, 0)
    low, high = chances[rows, before], chances[rows, after]
    share = np.divide(power - low, high - low, out=np.zeros(len(rows)), where=high > low)
    return np.where(high >= power, sizes[before] * (sizes[after] / sizes[before]) ** share.round(9), np.nan)


def _controls(noise: Noise, cells: Vector | float) -> Vector:
    """The pilot's, or more to keep its proportion. Never fewer than one perturbation has."""
    return np.maximum(noise.n_controls, cells * np.maximum(noise.n_controls / noise.n_cells.mean(), 1))


def _even(noise: Noise, cells: float) -> Design:
    every = np.full(len(noise.n_cells), float(cells))
    return replace(Design.of(noise), n_cells=every, n_controls=float(_controls(noise, cells)))


def _fixed(design: Design, choice: Choice) -> Design:
    counts = {
        name: np.full(len(design.n_cells), float(count))
        for name in ("guides", "replicates")
        if (count := getattr(choice, name)) and getattr(design, name) is not None
    }
    return replace(design, n_controls=choice.controls or design.n_controls, **counts)


def _cells_worth(noise: Noise, genes: Index) -> dict[str, float]:
    """The most cells that one guide, and one replicate, is worth."""
    worth, of_cells = {}, 1 + noise.shared * noise.n_cells
    for name, count in {"guides": noise.guides, "replicates": noise.replicates}.items():
        if count is not None:
            kinds = (kind for kind in noise.units if kind.are_guides == (name == "guides"))
            added = sum(kind.rho[genes].mean() * kind.exposure for kind in kinds)
            worth[name] = MOST_FROM_UNITS / max(np.median(added * count / of_cells), 1e-12)
    return worth


def _spread(design: Design, worth: dict[str, float]) -> Design:
    """With as many guides and replicates as the cells call for, and no fewer than it has."""
    counts = {
        name: np.maximum(getattr(design, name), np.ceil(design.n_cells / worth[name])) for name in worth
    }
    return replace(design, **counts)


def _rounded_up(count: Vector) -> Vector:
    """To two digits, since the pilot knows no more.

    >>> _rounded_up(np.array([2.1, 20, 101, 1234])).tolist()
    [3.0, 20.0, 110.0, 1300.0]
    """
    step = np.maximum(10 ** (np.floor(np.log10(count)) - 1), 1)
    return np.ceil(np.round(count / step, 6)) * step
