"""`crlflow bench gscale`: the published algorithm and the default on vectors, beside the paper's figures."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from crl_core.benchmarks.gscale import trial
from crl_core.simulation.nonlinear_mixing import THREE_LAYERS, LayeredDesign
from crlflow.bench import gscale_screen
from crlflow.bench.runner import Bench, Size, mean_and_error

# The method was developed on seeds below this.
FIRST_SEED = 1000
# With exact scores the paper takes expectations over 200 samples; a further fifth is held out here.
EXACT = LayeredDesign(samples=250)


@dataclass(frozen=True)
class Row:
    """paper, target: MCC and SHD. default, published: the graphs that each gets at --quick, by default and
    at --full.
    """

    name: str
    design: LayeredDesign
    paper: tuple[str, str]
    target: tuple[str, str]
    default: tuple[int, int, int]
    published: tuple[int, int, int]
    exact: bool = False
    coupled: bool = True


DEEP = Row(
    "three layers, linear mechanisms", THREE_LAYERS, ("0.54", ""), ("0.93", "2.0"), (0, 5, 5), (0, 1, 5)
)
ROWS = (
    Row(
        "tanh, exact scores, n=5",
        EXACT,
        ("1.00", "0.00"),
        ("1.00", "0.00"),
        (0, 0, 0),
        (1, 5, 20),
        exact=True,
    ),
    Row("tanh, n=5", LayeredDesign(), ("0.75", "4.50"), ("0.99", "1.0"), (1, 10, 20), (0, 1, 20)),
    Row("tanh, n=8", LayeredDesign(nodes=8), ("0.71", "12.9"), ("0.98", "3.0"), (0, 10, 20), (0, 1, 20)),
    DEEP,
    replace(DEEP, name="three layers, MLP mechanisms", design=replace(THREE_LAYERS, mechanisms="mlp")),
    Row(
        "uncoupled, n=5",
        LayeredDesign(),
        ("not run", ""),
        ("coupled - 0.02", ""),
        (1, 10, 20),
        (0, 1, 20),
        coupled=False,
    ),
)
SIZES: tuple[Size, ...] = ("quick", "default", "full")


def run(bench: Bench) -> None:
    lines = [line for row in ROWS if bench.wants(row.name) for line in _lines(bench, row)]
    bench.table("GSCALE-I on vectors", lines)
    if lines:
        bench.note("Seconds are processor time on one core, from the raw columns to the edges.")
    gscale_screen.run(bench)


def _lines(bench: Bench, row: Row) -> Iterator[dict[str, Any]]:
    size = SIZES.index(bench.size)
    graphs = {"published": row.published[size], "refined": row.default[size]}
    if not any(graphs.values()):
        return
    for name, source, (mcc, shd) in ((row.name, "paper", row.paper), ("", "target", row.target)):
        yield {"setting": name, "method": source, "graphs": "", "MCC": mcc, "SHD": shd}
    for variant in filter(graphs.get, graphs):
        options = {"variant": variant, "coupled": row.coupled}
        case = {"design": asdict(row.design), "options": options, "exact": row.exact, "device": bench.device}
        trials = bench.trials(
            trial, [case | {"seed": FIRST_SEED + graph} for graph in range(graphs[variant])]
        )
        yield {"method": "default" if variant == "refined" else variant} | _measured(trials, row.coupled)


def _measured(trials: list[dict[str, Any]], coupled: bool) -> dict[str, Any]:
    figures = {name: [found[name] for found in trials] for name in trials[0]}
    return {
        "graphs": len(trials),
        "MCC": mean_and_error(figures["mcc"]),
        "SHD": mean_and_error(figures["shd"], 1),
        "lowest MCC": f"{min(figures['mcc']):.3f}",
        "false edges": f"{sum(figures['false'])} of {sum(figures['called'])}",
        "warned": sum(figures["warned"]),
        "seconds": mean_and_error(figures["seconds"], 0),
        "slowest": f"{max(figures['seconds']):.0f}",
    } | ({} if coupled else {"pairing right": sum(figures["paired"])})
