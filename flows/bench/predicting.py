"""Running just the stages that predictions need, for the benchmarks that score them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from anndata import AnnData

from crlflow.data.cache.store import Ref
from crlflow.pipeline import steps
from crlflow.settings.job import Settings

# The predictor reads nothing of the causal graph.
UNUSED = {"scores", "fit", "graph", "umap"}


@contextmanager
def evaluated(screen: Path | AnnData, **options: Any) -> Iterator[dict[str, Ref]]:
    """The stores of the stages up to `evaluate`, in a cache that lasts as long as the block."""
    with TemporaryDirectory() as folder:
        if isinstance(screen, AnnData):
            screen.write_h5ad(path := Path(folder, "screen.h5ad"))
            screen = path
        settings = Settings(inputs=(screen,), cache=Path(folder, "cache"), no_track=True, **options)
        yield {
            step.ref.stage: step().value
            for step in steps(settings, "evaluate")
            if step.ref.stage not in UNUSED
        }
