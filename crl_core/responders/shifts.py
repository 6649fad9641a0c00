"""Real measurements under pure shifts, where a slight misfit of an exact model would be read as edges."""

from dataclasses import replace

import numpy as np

from crl_core.arrays import Matrix
from crl_core.edges import Edges
from crl_core.environments import Environments
from crl_core.fits import Fit, FitOptions, state_guarantee
from crl_core.linalg import unit_variance, whitener
from crl_core.responders.fitting import refine

# An intervention clearly shifts its node if it moves the mean by this many standard deviations.
CLEAR_SHIFT = 1.0


def _shifts(data: Environments) -> Matrix:
    """The mean shift of each node's first intervention. Returns (nodes, d)."""
    means = data.moments().means
    return means[data.leaders] - means[0]


def explained_by_shifts(white: Environments, options: FitOptions) -> bool:
    """Whether every node is clearly shifted, and the tests with a margin and a sandwich find no ancestor."""
    if np.linalg.norm(_shifts(white), axis=1).min() < CLEAR_SHIFT:
        return False
    return not refine(replace(white, noise=None), replace(options, intervention="soft")).proposed.any()


def as_shifts(data: Environments, fit: Fit) -> Fit:
    """The fit without edges, and with the score difference of a Gaussian shift for each latent.

    With independent latents, `inverse(covariance) shift` is also the best linear predictor of the one
    that was shifted, however noisy the measurements are.
    """
    rows = whitener(np.atleast_2d(np.cov(data.values, rowvar=False)))
    return Fit(
        encoder=unit_variance(_shifts(data) @ rows.T @ rows, data.moments().covariances[0]),
        offset=fit.offset,
        **Edges.of(np.zeros_like(fit.edges), fit.kind, tested=False).matrices(),
        recovery="noise",
        guarantee=state_guarantee("noise", fit.kind, "each intervention shifts one latent variable"),
        method=(
            "The model of the covariances did not fit, so each latent variable was read from the Gaussian "
            "score difference of its mean shift (LSCALE-I, Varici et al.)."
        ),
        warnings=fit.warnings,
        why_empty=(
            "The data do not fit the model of the covariances, and tests that allow for that find no edge. "
            "That is no evidence that the programs are independent."
        ),
    )


def described_by_shifts(data: Environments, fit: Fit) -> Fit:
    """In place of a contradicted fit: each node's mean shift, per unit of a score along it."""
    scored, shifts = as_shifts(data, fit), _shifts(data)
    return replace(
        scored.withheld("the data contradict the model"),
        decoder=shifts / np.sum(scored.encoder * shifts, axis=1, keepdims=True),
        method="The model did not fit, so each program is its strongest perturbation's mean shift.",
        warnings=fit.warnings,
        set_aside=fit.set_aside,
    )
