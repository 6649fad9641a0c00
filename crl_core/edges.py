"""The one record of edges between numbered nodes. They may form cycles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from crl_core.arrays import Index, Mask, Matrix, Stack, Vector

EdgeKind = Literal["direct", "ancestral"]

# What a matrix holds for a pair that has no row.
_ABSENT = {"called": False, "weight": 0.0, "support": 0.0, "p_value": 1.0, "q_value": 1.0}


@dataclass(frozen=True)
class Edges:
    """A row for each tested pair among `nodes` nodes. NaN marks what was not estimated.

    weight: the target's change for one standard deviation of the source; if nonlinear, see `typical_slope`.
    support: the share of refits in which the edge holds. Without refits its test's power stands in.
    """

    nodes: int
    source: Index
    target: Index
    called: Mask
    weight: Vector
    support: Vector
    p_value: Vector
    q_value: Vector
    kind: EdgeKind

    @classmethod
    def of(
        cls, graph: Mask, kind: EdgeKind = "direct", tested: Mask | bool = True, **columns: Matrix
    ) -> Edges:
        """From matrices (n, n), indexed [source, target] and named as the columns. `graph` marks the called.

        >>> Edges.of(np.array([[False, True], [True, False]])).table(["A", "B"])["target"].tolist()
        ['B', 'A']
        """
        source, target = np.nonzero(np.broadcast_to(tested, graph.shape))
        matrices = dict.fromkeys(_ABSENT, np.full(graph.shape, np.nan)) | columns | {"called": graph}
        rows = {name: matrix[source, target] for name, matrix in matrices.items()}
        return cls(len(graph), source, target, kind=kind, **rows)

    @property
    def graph(self) -> Mask:
        """The called edges, (n, n)."""
        return self.matrix("called")

    def matrix(self, column: str) -> Matrix:
        """One column as an (n, n) matrix, indexed [source, target]."""
        matrix = np.full((self.nodes, self.nodes), _ABSENT[column])
        matrix[self.source, self.target] = getattr(self, column)
        return matrix

    def matrices(self) -> dict[str, Any]:
        """The fields in which a `Fit` stores its edges. Only a called edge has a weight there."""
        return {
            "edges": self.graph,
            "weights": np.where(self.graph, self.matrix("weight"), 0),
            "p_values": self.matrix("p_value"),
            "q_values": self.matrix("q_value"),
            "support": self.matrix("support"),
            "kind": self.kind,
        }

    def having(self, **columns: Matrix) -> Edges:
        """The same rows, with some columns taken from (n, n) matrices."""
        rows: dict[str, Any] = {name: matrix[self.source, self.target] for name, matrix in columns.items()}
        return replace(self, **rows)

    def among(self, chosen: Mask) -> Edges:
        """The same edges in a larger graph, of which these nodes are the `chosen` ones."""
        number = np.flatnonzero(chosen)
        return replace(self, nodes=len(chosen), source=number[self.source], target=number[self.target])

    def table(self, names: Sequence[str]) -> dict[str, NDArray[Any]]:
        """The called edges between named nodes, as the columns of edges.csv."""
        ends = {end: np.array(names, dtype=str)[getattr(self, end)] for end in ("source", "target")}
        numbers = {name: getattr(self, name) for name in ("weight", "support", "q_value")}
        columns = ends | numbers | {"kind": np.full(len(self.called), self.kind)}
        return {name: column[self.called] for name, column in columns.items()}


def typical_slope(slopes: Stack) -> Matrix:
    """A nonlinear edge's weight: the root mean square of its slopes (cells, ...), signed as their mean."""
    return np.copysign(np.sqrt((slopes**2).mean(axis=0)), slopes.mean(axis=0))
