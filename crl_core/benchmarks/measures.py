"""What every trial measures: the time of its fit, and its edges against the true ones."""

import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from crl_core.arrays import Mask
from crl_core.metrics import shd

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


def timed(
    call: Callable[Arguments, Value], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> tuple[Value, float]:
    """What the call gives, and its processor seconds, which other work on the machine hardly changes."""
    start = time.process_time()
    return call(*args, **kwargs), time.process_time() - start


def edge_figures(truth: Mask, called: Mask) -> dict[str, int]:
    """The SHD, and the numbers of true edges, of called ones, and of false ones among those."""
    edges = {"true": truth, "called": called, "false": called & ~truth}
    return {"shd": shd(truth, called)} | {name: int(mask.sum()) for name, mask in edges.items()}
