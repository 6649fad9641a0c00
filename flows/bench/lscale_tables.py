"""The rows of the LSCALE-I benchmark, with the figures of Varici et al. (Tables 3 to 8 and 11)."""

from dataclasses import dataclass, replace

from crl_core.simulation.linear_mixing import Design

# MCC, the mixing error (l_scale if hard, l_pa if soft and linear, else l_sur), and SHD.
Figures = tuple[float | None, float | None, float | None]


@dataclass(frozen=True)
class Row:
    """exact, estimated: the paper's figures with each kind of score. target: ours, for the default.

    accurate: from Table 11, the share of graphs with l_scale under 0.1 for the paper's LSCALE-I, then
    the mean l_scale and that share for Squires et al.
    """

    table: str
    design: Design
    exact: Figures | None = None
    estimated: Figures | None = None
    target: Figures | None = None
    accurate: tuple[float, float, float] | None = None

    @property
    def name(self) -> str:
        d = self.design
        return f"{d.mechanisms} {d.intervention} n={d.nodes} d={d.dimension} samples={d.samples}"


def _linear(intervention: str, nodes: int, samples: int, dimension: int = 100) -> Design:
    return Design("linear", "hard" if intervention == "hard" else "soft", nodes, dimension, samples)


QUADRATIC_HARD = Design("quadratic", "hard", samples=50_000)
MLP_HARD = Design("mlp", "hard", samples=50_000)
QUADRATIC_SOFT = Design("quadratic", "soft", samples=50_000)
FIGURE_7 = Design("quadratic", "hard", dimension=25, samples=10_000)
# Two parents a node on average.
LARGE = Design(nodes=50, density=4 / 49)

# fmt: off
ROWS = [
    Row("Table 3", _linear("hard", 5, 5000), (1, 0.02, 0.17), (1, 0.06, 0.11), (None, 0.035, 0.05),
        (0.92, 0.66, 0.67)),
    Row("Table 3", _linear("hard", 5, 10_000), (1, 0.01, 0.09), (1, 0.04, 0.09), None, (0.96, 0.51, 0.74)),
    Row("Table 3", _linear("hard", 5, 50_000), (1, 0.01, 0.03), (1, 0.03, 0.07), None, (0.94, 0.24, 0.88)),
    Row("Table 3", _linear("hard", 8, 5000), (1, 0.03, 0.03), (1, 0.08, 0.46), (None, 0.055, 0.10),
        (0.86, 1.28, 0.36)),
    Row("Table 3", _linear("hard", 8, 10_000), (1, 0.02, 0.06), (1, 0.06, 0.18), None, (0.95, 1.09, 0.45)),
    Row("Table 3", _linear("hard", 8, 50_000), (1, 0.01, 0.02), (1, 0.03, 0.04), None, (0.96, 0.68, 0.66)),
    Row("Table 4", _linear("hard", 5, 10_000, 25), (1, 0.01, 0.28), (1, 0.03, 0.03)),
    Row("Table 4", _linear("hard", 5, 10_000, 50), (1, 0.01, 0.23), (1, 0.03, 0.04)),
    Row("Table 4", _linear("hard", 5, 10_000, 100), (1, 0.01, 0.06), (1, 0.04, 0.09)),
    Row("Table 4", _linear("hard", 5, 10_000, 200), (1, 0.01, 0.07), (1, 0.05, 0.16)),
    Row("Table 5", QUADRATIC_HARD, (1, 0.01, 0.03), (0.93, 0.69, 2.62), (0.99, 0.15, 0.5)),
    Row("Table 6", MLP_HARD, (1, 0.03, 0.01), (0.94, 0.62, 4.27), (0.985, 0.3, 1.0)),
    Row("Table 7", _linear("soft", 5, 5000), (0.98, 0, 0.01), (0.98, 0.04, 0.59), (None, None, 0.3)),
    Row("Table 7", _linear("soft", 5, 10_000), (0.98, 0, 0), (0.98, 0.03, 0.36)),
    Row("Table 7", _linear("soft", 5, 50_000), (0.98, 0, 0), (0.98, 0.01, 0.28)),
    Row("Table 7", _linear("soft", 8, 5000), (0.98, 0, 0), (0.98, 0.07, 3.84), (None, None, 1.5)),
    Row("Table 7", _linear("soft", 8, 10_000), (0.98, 0, 0), (0.98, 0.05, 1.23)),
    Row("Table 7", _linear("soft", 8, 50_000), (0.98, 0, 0), (0.98, 0.02, 0.49)),
    Row("Table 8", QUADRATIC_SOFT, (0.87, 0.34, 0.53), (0.60, 0.51, 2.79), (0.80, None, 1.2)),
    Row("Few samples", _linear("hard", 8, 500), target=(None, None, 1.0)),
    Row("Weak edges kept", replace(QUADRATIC_HARD, weakest_edge=0), target=(0.99, 0.15, 0.5)),
    Row("Weak edges kept", replace(MLP_HARD, weakest_edge=0), target=(0.985, 0.3, 1.0)),
    Row("Weak edges kept", replace(QUADRATIC_SOFT, weakest_edge=0), target=(0.80, None, 1.2)),
]
# fmt: on
