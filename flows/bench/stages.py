"""The pipeline on a data set, inside a trial: in this process, and in a cache of its own."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from anndata import AnnData

from crl_core.arrays import Matrix
from crl_core.layout import CONTROL
from crlflow.data.cache.store import Record, Ref
from crlflow.data.vocabulary import Screen
from crlflow.pipeline import steps
from crlflow.settings.job import Settings
from crlflow.tasks.effects import Effects
from crlflow.tasks.evaluate.scorecard import Evaluation
from crlflow.tasks.fit import Fitted
from crlflow.tasks.graph import Graph
from crlflow.tasks.ingest import open_matrix
from crlflow.tasks.network import GeneNetwork
from crlflow.tasks.parallel import spreading
from crlflow.tasks.programs import Programs


def _record(stage: str, kind: type[Record]) -> "cached_property[Record]":
    return cached_property(lambda stages: stages[stage].load(kind))


class Stages(dict[str, Ref]):
    """Runs the stages up to `until`. Their stores are its items, and what they hold its attributes."""

    screen = _record("ingest", Screen)
    effects = _record("effects", Effects)
    programs = _record("programs", Programs)
    fitted = _record("fit", Fitted)
    network = _record("network", GeneNetwork)
    graph = _record("graph", Graph)
    evaluation = _record("evaluate", Evaluation)

    def __init__(self, settings: Settings, until: str) -> None:
        self.settings = settings
        # The trials are what is spread over the workers, which need not share this cache.
        with spreading(1):
            for step in steps(settings, until):
                self[step.ref.stage] = step().value

    @cached_property
    def latents(self) -> Matrix:
        return self["fit"].matrix("latents").read(slice(None))

    @property
    def program_of(self) -> pd.Series:
        """The program of each perturbation that has one."""
        return self.programs.members.set_index("perturbation")["program"]

    @property
    def suggested(self) -> list[Any]:
        """The significant edges: first the called ones, then the unstable ones, which have a `reason`."""
        return [*self.graph.edges.itertuples(), *self.graph.rejected.itertuples()]

    def metric(self, method: str, metric: str) -> pd.Series:
        """Its value for each measured combination."""
        table = self.evaluation.table
        return table["value"][(table["method"] == method) & (table["metric"] == metric)]

    def cells(self, conditions: list[str], columns: list[str]) -> AnnData:
        """The cells of these conditions as a new screen, with these columns of theirs and any depth."""
        cells = self.screen.cells
        (rows,) = cells["condition"].isin(conditions).to_numpy().nonzero()
        values = open_matrix(self["ingest"], self.settings.inputs).take(rows)
        obs = cells.iloc[rows][columns + ["depth"] * self.screen.has_depth]
        return AnnData(values, obs=obs, var=pd.DataFrame(index=self.screen.genes))


@contextmanager
def analysed(
    source: AnnData | Path,
    until: str = "graph",
    groups: Mapping[str, Any] | None = None,
    mapping: pd.DataFrame | None = None,
    **settings: Any,
) -> Iterator[Stages]:
    """With `groups`, from perturbation to program, in place of learned ones. mapping: its table."""
    with TemporaryDirectory() as folder:
        if isinstance(source, AnnData):
            source.write_h5ad(path := Path(folder, "screen.h5ad"))
            source = path
        if groups is not None:
            settings["groups"] = Path(folder, "groups.csv")
            pd.Series(groups, name="program").rename_axis("perturbation").to_csv(settings["groups"])
        if mapping is not None:
            settings["mapping"] = Path(folder, "mapping.csv")
            mapping.to_csv(settings["mapping"], index=False)
        yield Stages(Settings(inputs=(source,), cache=Path(folder, "cache"), **settings), until)


def evaluated(source: AnnData | Path, **settings: Any) -> AbstractContextManager[Stages]:
    """The stages that predictions need."""
    return analysed(source, "evaluate", no_umap=True, **settings)


@lru_cache(maxsize=1)
def control_cells(path: Path) -> tuple[AnnData, str | None]:
    """A screen's control cells with their batches, and the column of their depth if they have one."""
    with analysed(path, "ingest") as run:
        controls = run.cells([CONTROL], ["batch"] * (run.screen.cells["batch"].nunique() > 1))
    return controls, "depth" if "depth" in controls.obs else None
