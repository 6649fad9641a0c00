"""The predictor that a run leaves in its results, which is all that `predict` needs.

The file is a zipped Zarr 3 group of plain arrays, with the fields' tree as JSON in the attribute `record`
(docs/predictions.md lists them). It holds no pickle and no class name. The field names of `Model` and of the
dataclasses inside it are the format: add fields only with a default, and never rename or remove one.
"""

from dataclasses import dataclass, field
from pathlib import Path

from crl_core.combinations.decoding import Decoder
from crl_core.combinations.latents import Sampler
from crl_core.combinations.predictor import Predictor
from crl_core.errors import InputError
from crl_core.preprocessing.normalisation import Scale
from crlflow.data.cache.records import load_stored, save_file

FILE_NAME = "model.zarr.zip"
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Model:
    """genes: all of the input's, in its order. singles: the predictor's rows. decoder: None without cells."""

    genes: list[str]
    singles: list[str]
    scale: Scale
    predictor: Predictor
    decoder: Decoder | None
    sampler: Sampler
    context: str = ""
    others: list["Model"] = field(default_factory=list)  # of the further contexts

    @property
    def by_context(self) -> dict[str, "Model"]:
        return {each.context: each for each in (self, *self.others)}


def save_model(folder: Path, model: Model) -> None:
    save_file(folder / FILE_NAME, model, FORMAT_VERSION)


def load_model(folder: Path) -> Model:
    """The model in a folder of results."""
    path = folder / FILE_NAME
    if not path.is_file():
        cause = f"has no {FILE_NAME}" if folder.is_dir() else "is not a folder"
        raise InputError(f"{folder} {cause}. Name the folder that `crlflow run --out` wrote.")
    return load_stored(path, Model, FORMAT_VERSION)
