"""The whitened coordinates in which the likelihood is maximised."""

import numpy as np

from crl_core.arrays import Matrix, Vector
from crl_core.environments import Moments
from crl_core.errors import InputError
from crl_core.linalg import spanned_axes, whitener

# Newton's matrix has d^4 entries, so beyond the nodes only this many directions are kept.
LINEAR_HIDDEN, NONLINEAR_HIDDEN = 25, 3
# Below this many samples a direction, Wald tests on an environment's covariance lose their level.
SAMPLES_PER_DIRECTION = 10
# In whitened units. It lets an intervention hold a variable constant, and is far below sampling error.
VARIANCE_FLOOR = 1e-6


def spanning_axes(moments: Moments, nodes: int) -> tuple[Matrix, Vector]:
    """The principal axes of all samples, after checking that they can hold `nodes` variables."""
    axes, deviations = spanned_axes(moments.pool(np.arange(len(moments.counts)))[2])
    if (rank := min(len(axes), len(whitener(moments.covariances[0])))) < nodes:
        raise InputError(
            f"The controls vary in only {rank} directions, too few for {nodes} latent variables. "
            "Group the perturbations into fewer programs, or measure more columns or controls."
        )
    if moments.counts.min() < nodes + 3:
        raise InputError(
            f"An environment has only {moments.counts.min():.0f} samples, too few for {nodes} latent "
            "variables. Leave it out, or group the perturbations into fewer programs."
        )
    return axes, deviations


def changing_rows(moments: Moments, nodes: int, hidden: int) -> Matrix:
    """Rows (k, d) that whiten the controls and span the directions that the interventions change most."""
    axes, deviations = spanning_axes(moments, nodes)
    rows = axes / deviations[:, None]
    local = moments.project(rows)
    changes, shifts = local.covariances[1:] - local.covariances[0], local.means[1:] - local.means[0]
    evidence = np.tensordot(local.counts[1:], changes @ changes, 1) + (shifts.T * local.counts[1:]) @ shifts
    size = np.clip(int(moments.counts.min()) // SAMPLES_PER_DIRECTION, nodes, nodes + hidden)
    rows = np.linalg.eigh(evidence)[1][:, -size:].T @ rows
    return whitener(rows @ moments.covariances[0] @ rows.T) @ rows


def floored(moments: Moments) -> Moments:
    """Whitened moments whose covariances can all be inverted."""
    floor = VARIANCE_FLOOR * np.eye(moments.means.shape[1])
    return Moments(moments.counts, moments.means, moments.covariances + floor)
