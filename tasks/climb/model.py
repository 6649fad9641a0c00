"""The CLIMB model that a run leaves in its results, for counterfactuals.

It is stored as `crlflow.data.results.model` stores the predictor, and the same rule holds: the field names of
`ClimbModel` and of the dataclasses inside it are the format, as are the network's sizes and weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from crl_core.arrays import Matrix, Vector
from crl_core.fits import Fit
from crl_core.methods.climb.counterfactuals import intervened
from crlflow.data.vocabulary import ImageShape, PixelRange, Screen
from crlflow.tasks.climb.features import Features

FILE_NAME = "climb.zarr.zip"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class ClimbModel:
    """names: of the factors. cautions: what to say with every counterfactual.

    composition, reversibility: their errors on the fitted samples, as shares of `spread`, which is the root
    mean variance of those samples' features. fingerprint: that of the run's input.
    """

    names: list[str]
    fit: Fit
    features: Features
    image: ImageShape | None
    pixel_range: PixelRange | None
    cautions: list[str]
    composition: float
    reversibility: float
    spread: float
    fingerprint: float

    def counterfactual(self, values: Matrix, held: Mapping[str, float | Vector]) -> tuple[Matrix, Matrix]:
        """The factors (rows, n) and mean features (rows, d) of `values` with the named factors held."""
        factors = intervened(
            self.fit, values, {self.names.index(name): value for name, value in held.items()}
        )
        return factors, self.fit.decode(factors, values)


def fingerprint(screen: Screen) -> float:
    """A number that changes with the values, and not with a file's format or its other columns."""
    return float(screen.cells["total"].abs().sum())
