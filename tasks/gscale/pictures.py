"""What a fit on images looks like: reconstructions, and each latent variable moved alone."""

import numpy as np

from crl_core.arrays import Matrix
from crl_core.environments import Environments
from crl_core.fits import Fit
from crlflow.tasks.figures import Exhibit, picture_grid

RECONSTRUCTED = 8
# In standard deviations of the controls. Further out, a decoder has seen too few pictures.
STEPS = np.arange(-2, 2.5, 0.5)


def reconstructions(fit: Fit, data: Environments, latents: Matrix) -> Exhibit:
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


def traversals(fit: Fit, data: Environments, latents: Matrix, names: list[str]) -> Exhibit:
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
