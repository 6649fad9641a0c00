"""Reading the cells or images that a stored CLIMB model is applied to."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from crl_core.arrays import Index, Matrix
from crl_core.errors import InputError
from crl_core.preprocessing.normalisation import dense
from crl_core.wording import listed, suggestion
from crlflow.data.cache.digests import Input
from crlflow.data.cache.store import Ref, build
from crlflow.data.readers.column_names import as_text
from crlflow.data.readers.formats import read_images
from crlflow.data.vocabulary import Request, Screen
from crlflow.settings.sections import Reading
from crlflow.tasks import ingest
from crlflow.tasks.fit.climb import ClimbModel, fingerprint
from crlflow.tasks.fit.features import Features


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
        return (
            self.names.get_indexer_for(list(dict.fromkeys(wanted))) if wanted else np.arange(len(self.names))
        )


def open_subjects(
    model: ClimbModel, summary: Mapping[str, Any], source: Path | None, scratch: Path
) -> Subjects:
    """summary: that of the run, whose own input is read if there is no `source`."""
    run, store = summary["settings"], Ref(scratch, "ingest", "subjects")
    if source is None:
        return _of_the_run(model, run, store)
    source = source.expanduser().absolute()
    if model.image and model.pixel_range:
        names, pixels = read_images(source, model.image, model.pixel_range)
        return Subjects(pd.Index(names), lambda rows: (pixels[rows], pixels[rows]), [])
    roles = summary["input"]["columns"]
    request = Request(
        (source,),
        perturbation="",
        batch="",
        depth=roles.get("depth", run["depth"]),
        ignore=tuple(filter(None, [run["batch"], *run["covariates"], *run["ignore"]])),
        layer=run["layer"],
        scale=model.features.scale,
        labels_optional=True,
        fewest_cells=1,
    )
    try:
        screen = _read(request, store)
    except InputError as error:
        raise InputError(
            f"{source.name} must be laid out as the run's input was, on the same scale and with the columns "
            f"and layer that the run used. {error}"
        ) from error
    return _subjects(model.features, _with_terms(screen, model.features, roles.get("batch")), request, store)


def _of_the_run(model: ClimbModel, run: Mapping[str, Any], store: Ref) -> Subjects:
    reading = Reading(**{name: run[name] for name in Reading.model_fields if name in run})
    request = Request(**dict(reading), labels_optional=True)
    screen = _read(request, store)
    same = math.isclose(fingerprint(screen), model.fingerprint, rel_tol=1e-6)
    if not same or set(model.features.covariates) - set(screen.covariates):
        raise InputError(
            f"The run's input {request.inputs[0]} has changed since the run. Repeat the run, or name the "
            "file with --input to use it as it is now."
        )
    return _subjects(model.features, screen, request, store)


def _read(request: Request, store: Ref) -> Screen:
    build(
        store, partial(ingest.read, request=request), [Input.of(path, store.cache) for path in request.inputs]
    )
    return store.load(Screen)


def _with_terms(screen: Screen, features: Features, batch: str | None) -> Screen:
    """With batches and covariates coded as in the run. A few cells on their own would be coded otherwise."""
    obs, covariates = screen.obs.set_axis(screen.cells.index), {}
    for term in features.covariates:
        if term in obs:
            covariates[term] = pd.to_numeric(as_text(obs[term]), errors="coerce").astype(float)
        elif name := next((name for name in obs if term.startswith(f"{name}=")), None):
            covariates[term] = (as_text(obs[name]) == term.removeprefix(f"{name}=")).astype(float)
        else:
            raise InputError(f"The input has no column for the run's covariate {term!r}. Add it.")
    cells = screen.cells.assign(batch=as_text(obs[batch]).fillna("") if batch in obs else "")
    return replace(screen, cells=cells, covariates=pd.DataFrame(covariates, index=obs.index))


def _subjects(features: Features, screen: Screen, request: Request, store: Ref) -> Subjects:
    matrix, columns = (
        ingest.open_matrix(store, request.inputs),
        pd.Index(screen.genes).get_indexer(features.genes),
    )
    if (columns < 0).any():
        missing = listed(np.array(features.genes)[columns < 0], 5)
        raise InputError(f"{request.inputs[0].name} lacks columns that the model was fitted on: {missing}.")

    def read(rows: Index) -> tuple[Matrix, Matrix]:
        block = dense(matrix.take(rows)[:, columns])
        return features.levels(screen, rows, block), features.standardised(screen, rows, block)

    unseen = int((~screen.cells["batch"].isin(features.batches)).sum()) * (len(features.batches) > 1)
    warning = (
        f"{unseen:,} of the input's cells are in none of the fitted batches ({listed(features.batches, 3)}), "
        "so no batch's effect is removed from them."
    )
    return Subjects(screen.cells.index, read, [warning] * bool(unseen))
