"""A finished analysis, as Python sees it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from crl_core.errors import InputError
from crlflow.data.results.outputs import read_summary

if TYPE_CHECKING:
    from anndata import AnnData
    from pandas import DataFrame


class Result:
    """The results in a folder. Each file is read when it is first asked for."""

    def __init__(self, directory: Path | str) -> None:
        self.directory = Path(directory).expanduser().absolute()
        self.summary: dict[str, Any] = read_summary(self.directory)

    def __repr__(self) -> str:
        trust = self.summary["trust"]
        lines = [
            f"{statement} {trust[topic]}" if topic in ("graph", "predictions") else statement
            for topic, statement in self.summary["findings"].items()
        ]
        cautions = [f"Warning: {line}" for line in (*self.summary["misfit"], *self.summary["warnings"])]
        return "\n".join([*lines, *cautions, f"Report: {self.report}"])

    @property
    def report(self) -> Path:
        return self.directory / "report.html"

    @cached_property
    def perturbations(self) -> "DataFrame":
        return self._table("perturbations")

    @cached_property
    def genes(self) -> "DataFrame":
        return self._table("genes")

    @cached_property
    def programs(self) -> "DataFrame":
        return self._table("programs")

    @cached_property
    def edges(self) -> "DataFrame":
        return self._table("edges")

    @cached_property
    def pairs(self) -> "DataFrame":
        return self._table("pairs")

    @cached_property
    def evaluation(self) -> "DataFrame":
        return self._table("evaluation")

    @cached_property
    def interactions(self) -> "DataFrame":
        return self._table("interactions")

    @cached_property
    def checks(self) -> "DataFrame":
        return self._table("checks")

    @cached_property
    def cells(self) -> "AnnData":
        import anndata

        return anndata.read_h5ad(self._file("cells.h5ad"))

    def predict(
        self,
        combinations: str | Sequence[str] = (),
        *,
        all_pairs: bool = False,
        cells: int = 100,
        counts: bool = False,
        seed: int = 0,
        device: str = "auto",
    ) -> "AnnData":
        """Predict combinations such as "A+B" or ["A+B", "A+C"], or with `cells=0` their means."""
        from crlflow.api.prediction import predict

        self._check_unchanged()
        combinations = [combinations] if isinstance(combinations, str) else combinations
        return predict(
            self.directory,
            combinations,
            all_pairs=all_pairs,
            cells=cells,
            counts=counts,
            seed=seed,
            device=device,
        )

    def counterfactual(
        self,
        values: Mapping[str, float],
        *,
        input: Path | str | None = None,
        cells: str | Sequence[str] = (),
    ) -> "AnnData":
        """What cells or images would have been with CLIMB's factors held at `values`, as in `X_crl`.

        They are those of the run, or of the file `input`; `cells` names some of them.
        """
        from crlflow.api.counterfactuals import counterfactuals

        self._check_unchanged()
        source = None if input is None else Path(input)
        return counterfactuals(
            self.directory, values, source, [cells] if isinstance(cells, str) else list(cells)
        )

    def _table(self, name: str) -> "DataFrame":
        from crlflow.data.results.writers import read_csv

        return read_csv(self._file(f"{name}.csv"))

    def _file(self, name: str) -> Path:
        self._check_unchanged()
        if not (self.directory / name).exists():
            raise InputError(f"{self.directory} has no {name}. Run the analysis again to restore it.")
        return self.directory / name

    def _check_unchanged(self) -> None:
        if read_summary(self.directory)["key"] != self.summary["key"]:
            raise InputError(f"Another run has replaced the results in {self.directory}. Open them again.")
