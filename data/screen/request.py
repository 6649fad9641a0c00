"""What the user has said about how to read a screen."""

from dataclasses import dataclass
from pathlib import Path

from crl_core.layout import MIN_CELLS
from crlflow.data.screen.record import Scale


@dataclass(frozen=True)
class Request:
    """The reading flags, which `crlflow.settings.reading` documents. None means: recognise it."""

    inputs: tuple[Path, ...]
    labels: tuple[Path, ...] = ()
    mapping: Path | None = None
    perturbation: str | None = None
    control: str | None = None
    batch: str | None = None
    guide: str | None = None
    depth: str | None = None
    covariates: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    layer: str | None = None
    where: tuple[str, ...] = ()
    scale: Scale | None = None
    labels_optional: bool = False  # the method needs neither labels nor controls
    fewest_cells: int = MIN_CELLS  # of unlabelled input; a model that is fitted already needs only one

    @property
    def label_columns(self) -> list[str]:
        """The columns that --perturbation and --guide name. A comma may be part of a name, or join two."""
        names = [self.perturbation, *(self.perturbation or "").split(","), self.guide]
        return [name.strip() for name in names if name]

    @property
    def named_columns(self) -> list[str]:
        """Every column that a flag names. In a table, none of them is a gene."""
        filtered = [clause.partition("=")[0] for clause in self.where]
        roles = [*self.label_columns, self.batch, self.depth]
        return [name for name in (*roles, *self.covariates, *self.ignore, *filtered) if name]
