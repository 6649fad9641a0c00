"""Simulated Perturb-seq screens, with their ground truth inside.

- `obsm["latents"]`: (cells, programs), standardised in the controls.
- `uns["graph"]`: (programs, programs), true at [source, target] for a direct edge.
- `uns["weights"]`: those edges' weights between standardised latents; linear mechanisms only.
- `uns["perturbations"]`: a row for each single perturbation, with `program` (a column of the latents, or -1
  if inert), `shift` (in standard deviations) and `responder_fraction`. With `two_programs` also `second`
  and `second_shift`, for its other program.
- `uns["simulation"]`: the seed and the options, as JSON.
- `obs["responder"]`: whether any perturbation took effect in the cell.
- `varm["loadings"]`: (genes, programs), in log rate for one standard deviation. `varm["stress"]`: the same
  for the shared response, if there is one.

The labels are `obs["perturbation"]` ("control", "A" or "A+B"), with `obs["batch"]` and `obs["guide"]`
where there are several. With `guides_a_cell` they are `obs["guide"]` alone, as in "P1_g2|NTC_3_g1".
"""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.special import expit
from scipy.stats import zscore

from crl_core.arrays import Index, Mask, Matrix, Vector
from crl_core.causal_models import random_model
from crl_core.errors import InputError, check_choices
from crl_core.graphs import random_dag, topological_order
from crl_core.layout import CONTROL
from crl_core.simulation.counts import draw_counts, random_genes, sparse_loadings, thin

# The reference intervention, in standard deviations of its target.
SHIFT = -1.5
# What each kind leaves of the dependence on the parents, and of the noise's standard deviation.
CHANGES = {"hard": (0.0, 0.5), "soft": (0.5, 1.0), "shift": (1.0, 1.0)}
# Control cells drawn to standardise the latents: their standard deviations are then right to 0.5%.
PILOT_CELLS = 20_000
# The log odds that a guide is seen, and their rise for one standard deviation of log depth.
DETECTION = (1.5, 1.0)
# A further spread of log depth there, which makes it that of Gasperini et al. (2019).
CROWDED_DEPTH_SD = 0.5


@dataclass(frozen=True)
class ScreenDesign:
    """What to simulate. The defaults are the reference simulation; a pair of numbers is a uniform range."""

    n_programs: int = 5
    edge_probability: float = 0.5
    mechanism: Literal["linear", "quadratic"] = "linear"
    # All three shift the target. Hard also cuts its parents and quarters its noise variance; soft halves
    # its dependence on them.
    intervention: Literal["hard", "soft", "shift"] = "hard"
    n_active: int | None = None  # dealt to the programs in turn; by default one each
    n_inert: int = 0
    n_pairs: int = 0
    n_cells: int = 1000  # for each perturbation and each pair
    most_cells: int = 0  # if above n_cells, each has a number of cells between the two
    n_controls: int = 1000
    responders: tuple[float, float] = (0.7, 0.7)
    strength: tuple[float, float] = (1.0, 1.0)  # a perturbation's multiple of the reference shift
    opposite: float = 0.0  # the chance that a program's further perturbations push it the other way
    two_programs: float = 0.0  # the chance that a perturbation also shifts another, by half as much or more
    stress: float = 0.0  # every responder's move along one more program, as a multiple of its own shift
    n_guides: int = 1
    guide_strength: tuple[float, float] = (1.0, 1.0)  # a guide's multiple of its perturbation's shift
    knockdown: float = 0.0  # the share of its own gene that a responder loses; names them after genes
    n_genes: int = 1000
    n_nuisance: int = 3
    n_batches: int = 1
    batch_sd: float = 0.2  # of a gene's log rate between batches
    depth: float = 5000.0
    ambient: float = 0.0  # the share of a cell's molecules that come from the soup
    # If above 0, cells get this many guides on average, by chance. The n_controls / n_cells targets' worth
    # of control guides are among them, and a shallow cell shows fewer of its guides.
    guides_a_cell: float = 0.0

    def __post_init__(self) -> None:
        check_choices(self)
        singles = self.active + self.n_inert
        sizes = (self.n_programs, self.n_cells, self.n_controls, self.n_guides, self.n_genes, self.n_batches)
        extras = (self.active, self.n_inert, self.n_pairs, self.n_nuisance, self.batch_sd)
        shares = (self.edge_probability, *self.responders, self.opposite, self.knockdown, self.ambient)
        rules = {
            "n_programs, n_cells, n_controls, n_guides, n_genes, n_batches and depth must be positive": (
                min(sizes) > 0 and self.depth > 0
            ),
            "n_active, n_inert, n_pairs, n_nuisance and batch_sd cannot be negative": min(extras) >= 0,
            "edge_probability, responders, opposite, knockdown and ambient must lie between 0 and 1": all(
                0 <= share <= 1 for share in shares
            ),
            f"{self.active} active perturbations make fewer than {self.n_pairs} pairs; lower n_pairs": (
                self.n_pairs <= self.active * (self.active - 1) // 2
            ),
            "guides_a_cell cannot be negative, over half of the perturbations, or beside n_pairs": (
                0 <= self.guides_a_cell <= singles / 2 and not (self.guides_a_cell and self.n_pairs)
            ),
            "two_programs must lie between 0 and 1, and needs two programs": (
                0 <= self.two_programs <= (self.n_programs > 1)
            ),
            "a knockdown needs a gene for each perturbation; raise n_genes": (
                not self.knockdown or singles <= self.n_genes
            ),
        }
        for rule, holds in rules.items():
            if not holds:
                raise InputError(f"Cannot simulate this screen: {rule}.")

    @property
    def active(self) -> int:
        return self.n_programs if self.n_active is None else self.n_active


PRESETS: dict[str, dict[str, Any]] = {
    "reference": {},
    "demo": {
        "n_programs": 4,
        "n_active": 10,
        "n_inert": 3,
        "n_pairs": 6,
        "n_cells": 300,
        "n_genes": 500,
        "n_batches": 2,
        "n_guides": 2,
        "responders": (0.65, 0.9),
        "strength": (0.9, 1.3),
        "guide_strength": (0.8, 1.2),
        "knockdown": 0.8,
    },
    "many": {
        "n_programs": 8,
        "n_active": 40,
        "n_inert": 20,
        "n_cells": 300,
        "n_batches": 3,
        "n_guides": 3,
        "responders": (0.6, 0.8),
        "strength": (0.7, 1.3),
        "guide_strength": (0.8, 1.2),
    },
    "genome": {
        "n_programs": 50,
        "edge_probability": 0.04,
        "n_active": 1334,
        "n_inert": 666,
        "n_cells": 30,
        "most_cells": 300,
        "n_controls": 10_000,
        "n_batches": 3,
        "responders": (0.6, 0.8),
        "strength": (0.2, 2.0),
    },
    "crowded": {
        "n_programs": 8,
        "edge_probability": 0.3,
        "n_active": 48,
        "n_inert": 152,
        "n_cells": 600,
        "n_controls": 6000,
        "n_genes": 500,
        "n_batches": 2,
        "n_guides": 2,
        "responders": (0.6, 0.8),
        "strength": (0.7, 1.3),
        "guide_strength": (0.8, 1.2),
        "depth": 600.0,
        "guides_a_cell": 10.0,
    },
    "pairs": {"mechanism": "quadratic", "n_pairs": 10},
}


def simulate_screen(seed: int = 0, **options: Any) -> AnnData:
    """Simulate a screen. The options are the fields of `ScreenDesign`.

    >>> simulate_screen(seed=1, n_cells=50, n_controls=100, n_genes=200).shape
    (350, 200)
    """
    design = ScreenDesign(**options)
    # Separate streams keep a seed's graph and genes the same when the cells or the intervention change.
    model_rng, gene_rng, plan_rng, rng = np.random.default_rng(seed).spawn(4)
    genes = random_genes(
        gene_rng, design.n_genes, design.n_programs, design.n_nuisance, design.n_batches, design.batch_sd
    )
    gene_names = np.array(_numbered("G", design.n_genes))
    plan = _plan(plan_rng, design)
    own_gene = np.sort(np.argsort(-genes.base)[: max(len(plan), design.n_genes // 4)])
    if design.knockdown:
        own_gene = np.sort(plan_rng.choice(own_gene, len(plan), replace=False))
        plan.index = pd.Index(gene_names[own_gene])

    targets = (_scattered if design.guides_a_cell else _targets)(plan_rng, design, plan)
    guide = rng.integers(design.n_guides, size=targets.shape if design.guides_a_cell else (len(targets), 1))
    guide = np.broadcast_to(guide, targets.shape)
    batch = rng.permutation(len(targets)) % design.n_batches
    cell, slot = np.nonzero(targets >= 0)
    responds = rng.random(len(cell)) < plan["responder_fraction"].to_numpy()[targets[cell, slot]]
    cell, slot = cell[responds], slot[responds]
    target = targets[cell, slot]
    guide_strength = plan_rng.uniform(*design.guide_strength, (len(plan), design.n_guides))
    shift = plan["shift"].to_numpy()[target] * guide_strength[target, guide[cell, slot]]
    hits = [(cell, plan["program"].to_numpy()[target], shift)]
    if design.two_programs:
        hits.append((cell, plan["second"].to_numpy()[target], plan["second_shift"].to_numpy()[target]))
    hit, shifts = _per_program(
        (len(targets), design.n_programs), *map(np.concatenate, zip(*hits, strict=True))
    )
    latents, truth = _latents(model_rng, rng, design, hit, shifts)

    remaining = sparse.csr_array((len(targets), design.n_genes))
    if design.knockdown:
        left = np.log(max(1 - design.knockdown, np.finfo(float).tiny))
        remaining = sparse.csr_array((np.full(len(cell), left), (cell, own_gene[target])), remaining.shape)
    depth = design.depth * (rng.lognormal(0, CROWDED_DEPTH_SD, len(targets)) if design.guides_a_cell else 1)
    drivers, model, varm = latents, genes, {"loadings": genes.loadings}
    if design.stress:
        level = rng.standard_normal(len(targets)) + design.stress * np.bincount(
            cell, np.abs(shift), len(targets)
        )
        drivers = np.column_stack([latents, level])
        varm["stress"] = sparse_loadings(gene_rng, design.n_genes, 1)
        model = replace(genes, loadings=np.hstack([genes.loadings, varm["stress"]]))
    counts = draw_counts(rng, model, drivers, batch, remaining, depth=depth, ambient=design.ambient)
    if design.guides_a_cell:
        obs = _calls(rng, list(plan.index), targets, guide, counts.sum(axis=1))
    else:
        obs = _labels(design, list(plan.index), targets, guide[:, 0])
    if design.n_batches > 1:
        obs["batch"] = pd.Categorical([f"batch{b + 1}" for b in batch])
    obs["responder"] = hit.any(axis=1)
    return AnnData(
        sparse.csr_matrix(counts),
        obs=obs,
        var=pd.DataFrame(index=gene_names),
        obsm={"latents": latents},
        varm=varm,
        uns={**truth, "perturbations": plan, "simulation": json.dumps({"seed": seed, **asdict(design)})},
    )


def thin_controls(controls: AnnData, seed: int = 0, n_programs: int = 5, responders: float = 0.7) -> AnnData:
    """Deal real control cells to a control label and `n_programs` pure shifts, planted by thinning.

    The noise is the real screen's own and there is no edge to find. `obs` keeps its other columns, and
    the truth is under the same keys as in a simulated screen, without latents.
    """
    rng = np.random.default_rng(seed)
    plan = _plan(rng, ScreenDesign(n_programs=n_programs, responders=(responders, responders)))
    target = rng.permutation(controls.n_obs) % (n_programs + 1) - 1
    responder = (target >= 0) & (rng.random(len(target)) < responders)
    loadings = sparse_loadings(rng, controls.n_vars, n_programs)
    log_change = SHIFT * responder[:, None] * loadings.T[plan["program"].to_numpy()[target]]
    labels = pd.Categorical(np.array([*plan.index, CONTROL])[target])
    return AnnData(
        sparse.csr_matrix(thin(rng, controls.to_df().to_numpy(), log_change)),
        obs=controls.obs.assign(perturbation=labels, responder=responder),
        var=controls.var.copy(),
        varm={"loadings": loadings},
        uns={"graph": np.zeros((n_programs, n_programs), bool), "perturbations": plan},
    )


def _numbered(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{number:0{len(str(count))}d}" for number in range(1, count + 1)]


def _plan(rng: np.random.Generator, design: ScreenDesign) -> pd.DataFrame:
    """Each single perturbation's program, shift and responder fraction."""
    order = np.arange(design.active + design.n_inert)
    program = np.where(order < design.active, order % design.n_programs, -1)
    flipped = (order >= design.n_programs) & (rng.random(len(order)) < design.opposite)
    shift = SHIFT * rng.uniform(*design.strength, len(order)) * np.where(flipped, -1, 1)
    plan = pd.DataFrame(
        {
            "program": program,
            "shift": np.where(program >= 0, shift, 0.0),
            "responder_fraction": rng.uniform(*design.responders, len(order)) * (program >= 0),
        },
        index=_numbered("P", len(order)),
    )
    if design.two_programs:
        has_two = (program >= 0) & (rng.random(len(order)) < design.two_programs)
        second = (program + rng.integers(1, design.n_programs, len(order))) % design.n_programs
        plan["second"] = np.where(has_two, second, -1)
        plan["second_shift"] = has_two * shift * rng.uniform(0.5, 1, len(order))
    return plan


def _targets(rng: np.random.Generator, design: ScreenDesign, plan: pd.DataFrame) -> Index:
    """The one or two rows of the plan that each cell carries, padded with -1. Returns (cells, 2)."""
    singles = np.column_stack([np.arange(len(plan)), np.full(len(plan), -1)])
    pairs = np.empty((0, 2), int)
    if design.n_pairs:
        pairs = rng.choice(np.transpose(np.triu_indices(design.active, 1)), design.n_pairs, replace=False)
    conditions = np.vstack([singles, pairs])
    uneven = design.most_cells > design.n_cells
    sizes = rng.integers(design.n_cells, design.most_cells + 1, len(conditions)) if uneven else design.n_cells
    treated = np.repeat(conditions, sizes, axis=0)
    return rng.permutation(np.vstack([np.full((design.n_controls, 2), -1), treated]))


def _scattered(rng: np.random.Generator, design: ScreenDesign, plan: pd.DataFrame) -> Index:
    """The same by chance, where -2 and below are control guides. Returns (cells, the most guides)."""
    kinds = np.r_[np.arange(len(plan)), -2 - np.arange(round(design.n_controls / design.n_cells))]
    n_cells = round(len(kinds) * design.n_cells / design.guides_a_cell)
    carried = rng.random((n_cells, len(kinds))) < design.guides_a_cell / len(kinds)
    first = np.argsort(~carried, axis=1, kind="stable")[:, : carried.sum(axis=1).max()]
    return np.where(np.take_along_axis(carried, first, axis=1), kinds[first], -1)


def _calls(
    rng: np.random.Generator, names: list[str], targets: Index, guide: Index, depth: Vector
) -> pd.DataFrame:
    """The guides that are seen, of which a deep cell shows more."""
    chance = expit(DETECTION[0] + DETECTION[1] * zscore(np.log1p(depth)))
    seen = (targets != -1) & (rng.random(targets.shape) < chance[:, None])

    def spelt(target: int, number: int) -> str:
        return f"{names[target]}_g{number + 1}" if target >= 0 else f"NTC_{-target - 1}_g{number + 1}"

    calls = [
        "|".join(map(spelt, row[shown], own[shown])) or None
        for row, own, shown in zip(targets, guide, seen, strict=True)
    ]
    return pd.DataFrame({"guide": calls}, index=_numbered("cell", len(targets)), dtype="category")


def _per_program(shape: tuple[int, int], cell: Index, program: Index, shift: Matrix) -> tuple[Mask, Matrix]:
    """Which programs are hit in each cell, and how far. Two hits on one saturate: the stronger holds."""
    hit, up, down = np.zeros(shape, bool), np.zeros(shape), np.zeros(shape)
    where = cell[program >= 0], program[program >= 0]
    hit[where] = True
    np.maximum.at(up, where, shift[program >= 0])
    np.minimum.at(down, where, shift[program >= 0])
    return hit, up + down


def _latents(
    model_rng: np.random.Generator, rng: np.random.Generator, design: ScreenDesign, hit: Mask, shifts: Matrix
) -> tuple[Matrix, dict[str, Any]]:
    """Standardised latents for cells whose `hit` programs are intervened on, and the graph behind them."""
    graph = random_dag(design.n_programs, design.edge_probability, model_rng)
    model = random_model(graph, design.mechanism, model_rng)
    pilot = model.sample(PILOT_CELLS, model_rng)
    mean, sd = pilot.mean(axis=0), pilot.std(axis=0)
    gain, spread = CHANGES[design.intervention]
    noise = rng.standard_normal(hit.shape) * np.sqrt(model.variances)
    z = np.zeros(hit.shape)
    for node in topological_order(graph):
        drive = model.link(node, z)
        # The mechanism is weakened around the control mean, so the shift alone moves that mean.
        changed = (
            mean[node] + gain * (drive - mean[node]) + spread * noise[:, node] + shifts[:, node] * sd[node]
        )
        z[:, node] = np.where(hit[:, node], changed, drive + noise[:, node])
    truth: dict[str, Any] = {"graph": graph}
    if design.mechanism == "linear":
        truth["weights"] = model.weights[:, :, 0].T * sd[:, None] / sd
    return (z - mean) / sd, truth


def _labels(design: ScreenDesign, names: list[str], targets: Index, guide: Index) -> pd.DataFrame:
    carried = [[names[target] for target in row if target >= 0] or [CONTROL] for row in targets.tolist()]
    columns = {"perturbation": ["+".join(row) for row in carried]}
    if design.n_guides > 1:
        columns["guide"] = [
            "+".join(f"{name}_g{g + 1}" for name in row) for row, g in zip(carried, guide, strict=True)
        ]
    return pd.DataFrame(columns, index=_numbered("cell", len(targets)), dtype="category")
