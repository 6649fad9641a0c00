"""Counterfactual images, laid out as in Figure 3 of the CLIMB paper."""

from collections.abc import Mapping, Sequence

import numpy as np

from crl_core.arrays import Matrix
from crlflow.tasks.climb.model import ClimbModel
from crlflow.tasks.figures import Exhibit, picture_grid

COLUMNS = 8
CAPTION = (
    "Each column is one image. With no intervention the model should give it back (composition). Holding a "
    "factor at a value, in standard deviations, also moves that factor's descendants. Returning the factor "
    "to its old value should restore the image (reversibility)."
)


def draw_counterfactuals(
    model: ClimbModel, values: Matrix, interventions: Sequence[Mapping[str, float]]
) -> Exhibit:
    """Evenly spaced images of `values`: as they are, redrawn, and under each intervention and its undoing."""
    assert model.image is not None
    values = values[np.linspace(0, len(values) - 1, min(COLUMNS, len(values)), dtype=int)]
    before = model.fit.encode(values)
    rows = [("observed", values), ("no intervention", model.fit.decode(before, values))]
    for held in interventions:
        changed = model.counterfactual(values, held)[1].clip(0, 1)
        undone = model.counterfactual(changed, {name: before[:, model.names.index(name)] for name in held})[1]
        rows += [(spelt(held), changed), ("and back", undone)]
    labels, pictures = zip(*rows, strict=True)
    return picture_grid("Counterfactuals", CAPTION, np.array(pictures), model.image, labels)


def spelt(held: Mapping[str, float]) -> str:
    return f"do({', '.join(f'{name} = {value:g}' for name, value in held.items())})"
