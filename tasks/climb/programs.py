"""Stage `programs` for CLIMB, where --programs counts the causal factors and not the groups.

The perturbations are still grouped, because the predictor of combinations rests on the groups.
"""

from pathlib import Path

from crlflow.data.cache.store import Draft, Ref
from crlflow.tasks import programs


def run(
    draft: Draft, *, ingest: Ref, preprocess: Ref, effects: Ref, groups: Path | None, seed: int
) -> programs.Programs:
    return programs.run(
        draft, ingest=ingest, preprocess=preprocess, effects=effects, groups=groups, programs=None, seed=seed
    )
