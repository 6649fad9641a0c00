"""What a run of GSCALE-I adds to its fit: what each latent rests on, pictures, and on counts a graph."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from crl_core.arrays import Matrix
from crl_core.environments import Environments
from crl_core.errors import InputError
from crl_core.fits import Fit
from crl_core.methods import responders
from crl_core.methods.gscale.checks import discrepant
from crl_core.methods.gscale.published import COLLAPSED
from crl_core.neural.training import Training
from crl_core.wording import listed
from crlflow.tasks.figures.panels import Panel, picture_grid
from crlflow.tasks.fit import Fitted, Work, of_programs
from crlflow.tasks.fit.samples import Assignment, of_coordinates

RECONSTRUCTED = 8
# In standard deviations of the controls. Further out, a decoder has seen too few pictures.
STEPS = np.arange(-2, 2.5, 0.5)


TWO, ALIKE, ONE = "two or more that differ", "none that differ", "only one"
COST = (
    "GSCALE-I identifies a latent variable by comparing two different interventions on it. Without them, the "
    "latent may be mixed with the program's causes or with other programs, and its genes and edges with it"
)
# Two readings of a program that correlate less than this share under half of their variance.
AGREEMENT = 0.7
METHOD = (
    "Counting noise and escaping cells would read as edges between those latent variables, and nuisance "
    "variation as their genes. So edges, loadings and responder fractions come from the responder model."
)
GUARANTEE = (
    "The edges and each program's genes are those of the responder model, as with --method responders. What "
    "follows is that model's guarantee, and is not about the latent values given here."
)


def complete(fitted: Fitted, work: Work) -> Fitted:
    fit, data, names = fitted.fit, work.sample.data, work.grouping.names
    assert fit
    if COLLAPSED in fit.guarantee:
        raise InputError(f"There is nothing to report: {COLLAPSED}. Leave out --variant published.")
    latents = fit.encode(data.values)
    standing = standings(Environments(latents, data.environment, data.node))
    panels = [overview(names, work.assigned, standing)]
    if data.image:
        panels += [reconstructions(fit, data, latents), traversals(fit, data, latents, names)]
    fit = replace(fit, warnings=[*shortfalls(names, standing), *fit.warnings])
    if data.noise and work.options.variant == "refined":
        return replace(_under_responder_model(fit, work), panels=panels)
    return replace(fitted, fit=fit, panels=panels)


def _under_responder_model(ours: Fit, work: Work) -> Fitted:
    """GSCALE-I's latent variables with that model's graph, loadings and misfit."""
    names = work.grouping.names
    sample = of_coordinates(work.factors, work.sample.genes, names, None, work.options.seed)
    fitted = of_programs(replace(work, sample=sample), responders.fit(sample.data, work.options, Training()))
    theirs, values = fitted.fit, sample.data.values
    assert theirs
    correlations = np.diag(np.corrcoef(ours.encode(values), theirs.encode(values), rowvar=False), len(names))
    apart = np.array(names)[correlations < AGREEMENT]
    doubt = (
        f"The latent values of {listed(apart)} correlate less than {AGREEMENT} with the responder model's, "
        "and may be mostly noise. For those, prefer --method responders."
    )
    both = replace(
        theirs,
        encoder=ours.encoder,
        offset=ours.offset,
        network=ours.network,
        recovery=ours.recovery,
        guarantee=f"{ours.guarantee} {GUARANTEE} {theirs.guarantee}",
        method=f"{ours.method} {METHOD}",
        warnings=[*ours.warnings, *[doubt] * bool(len(apart)), *theirs.warnings],
    )
    return replace(fitted, fit=both)


def standings(latents: Environments) -> list[str]:
    """What each node has of the two different interventions that the theory needs."""
    counts = np.bincount(latents.node)
    return [
        TWO if differ else ALIKE if count > 1 else ONE
        for differ, count in zip(discrepant(latents), counts, strict=True)
    ]


def shortfalls(names: list[str], standing: list[str]) -> Iterator[str]:
    """The programs that lack what the theory needs, and what that costs."""
    lacks = {
        ONE: "have only one intervention, with no second perturbation or guide",
        ALIKE: "have interventions that cannot be told apart, which count as one",
    }
    lacking = {
        lack: [name for name, has in zip(names, standing, strict=True) if has == lack] for lack in lacks
    }
    if parts := [
        f"These programs {lacks[lack]}: {listed(who, len(who))}." for lack, who in lacking.items() if who
    ]:
        yield f"{' '.join(parts)} {COST}. A further perturbation of another strength would settle it."


def overview(names: list[str], chosen: Assignment, standing: list[str]) -> Panel:
    """The report's table of what each latent variable rests on."""
    sizes = np.bincount(chosen.environment[chosen.environment > 0] - 1)
    arms = pd.Series([f"{name} ({size:,})" for name, size in zip(chosen.names, sizes, strict=True)])
    table = {
        "program": names,
        "interventions (cells)": arms.groupby(chosen.node).agg(", ".join),
        "has": standing,
    }
    caption = f"The strongest perturbations of each program, or the guides of its only one. {COST}."
    return Panel("Interventions on each program", caption, pd.DataFrame(table))


def reconstructions(fit: Fit, data: Environments, latents: Matrix) -> Panel:
    """Fitted pictures from across the environments, over what the decoder makes of their latents."""
    assert data.image
    rows = np.argsort(data.environment, kind="stable")[
        np.linspace(0, len(latents) - 1, RECONSTRUCTED, dtype=int)
    ]
    pictures = data.values[rows]
    caption = (
        "Images of the fitted sample, taken evenly across the conditions, and what the decoder makes of "
        "them. What is lost here is not in the model."
    )
    grid = np.stack([pictures, fit.decode(latents[rows], pictures)])
    return picture_grid("Reconstructions", caption, grid, data.image, ["input", "decoded"])


def traversals(fit: Fit, data: Environments, latents: Matrix, names: list[str]) -> Panel:
    """The most typical control, with one latent at a time set to each of `STEPS`."""
    assert data.image
    controls = np.flatnonzero(data.environment == 0)
    typical, n = controls[np.linalg.norm(latents[controls], axis=1).argmin()], len(names)
    moved = np.where(np.eye(n, dtype=bool)[:, None], STEPS[:, None], latents[typical]).reshape(-1, n)
    grid = fit.decode(moved, data.values[[typical] * len(moved)]).reshape(n, len(STEPS), -1)
    caption = (
        "A typical control, decoded with one latent variable set to each value, in standard deviations of "
        "the controls. The others are held still, so nothing passes along the edges."
    )
    return picture_grid(
        "Latent traversals", caption, grid, data.image, names, [f"{step:g}" for step in STEPS]
    )
