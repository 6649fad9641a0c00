"""Reading the cells or images that a stored CLIMB model is applied to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Matrix
from crl_core.errors import InputError
from crl_core.screens.normalisation import dense
from crlflow.data.images import read_images
from crlflow.data.screen import Screen
from crlflow.data.wording import listed, suggestion
from crlflow.pipeline import compute
from crlflow.settings.job import Settings
from crlflow.settings.reading import Reading
from crlflow.tasks.climb.model import ClimbModel
from crlflow.tasks.ingest import open_matrix

# The reading settings that say what the values are, which hold for any file. The others concern labels.
OF_VALUES = ("batch", "depth", "covariates", "layer")


@dataclass(frozen=True)
class Subjects:
    """read: for some rows, their values on the scale of results, and as the model takes them."""

    names: pd.Index
    read: Callable[[Index], tuple[Matrix, Matrix]]
    warnings: list[str]

    def find(self, wanted: Sequence[str]) -> Index:
        """The rows of these names, or every row."""
        if unknown := [name for name in wanted if name not in self.names]:
            advice = suggestion(unknown[0], self.names) or f" Its names begin {listed(self.names, 3)}."
            raise InputError(f"The input has nothing named {listed(unknown)}.{advice}")
        return self.names.get_indexer(list(dict.fromkeys(wanted))) if wanted else np.arange(len(self.names))


def open_subjects(model: ClimbModel, run: Mapping[str, Any], source: Path | None, scratch: Path) -> Subjects:
    """run: the settings of the run, whose own input is read if there is no `source`."""
    if source is None:
        if gone := [path for path in run["inputs"] if not Path(path).exists()]:
            raise InputError(
                f"The run's input {gone[0]} is no longer there. Name the cells or images with --input."
            )
        return _ingested(model, {name: run[name] for name in Reading.model_fields if name in run}, scratch)
    source = source.expanduser().absolute()
    if model.image and model.pixel_range:
        names, pixels = read_images(source, model.image, model.pixel_range)
        return Subjects(pd.Index(names), lambda rows: (pixels[rows], pixels[rows]), [])
    reading = {"inputs": [source], "perturbation": "", "scale": model.features.scale}
    return _ingested(model, reading | {name: run[name] for name in OF_VALUES}, scratch)


def _ingested(model: ClimbModel, reading: Mapping[str, Any], scratch: Path) -> Subjects:
    settings = Settings(**reading, method="climb", cache=scratch, no_track=True)
    ingest, features = compute(settings, until="ingest")["ingest"], model.features
    screen, matrix = ingest.load(Screen), open_matrix(ingest, settings.inputs)
    columns = pd.Index(screen.genes).get_indexer(features.genes)
    if (columns < 0).any():
        missing = listed(np.array(features.genes)[columns < 0], 5)
        raise InputError(f"{settings.title} lacks columns that the model was fitted on: {missing}.")

    def read(rows: Index) -> tuple[Matrix, Matrix]:
        block = dense(matrix.take(rows)[:, columns])
        return features.levels(screen, rows, block), features.standardised(screen, rows, block)

    unseen = sorted(set(screen.cells["batch"]) - set(features.batches)) if len(features.batches) > 1 else []
    warning = f"The fit knew no batch {listed(unseen)}, so its effect is not removed from those cells."
    return Subjects(screen.cells.index, read, [warning] * bool(unseen))
