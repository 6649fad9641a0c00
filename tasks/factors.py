"""Stage `factors`: give each cell a few coordinates, with their measurement noise."""

from dataclasses import dataclass

from crl_core.environments import Environments
from crl_core.factors.coordinates import CountMap
from crl_core.factors.measuring import Factorisation, factorise
from crlflow.data.cache.store import Draft, Ref
from crlflow.data.vocabulary import Screen
from crlflow.tasks.parallel import fan_out
from crlflow.tasks.preprocess import Prepared, assay_of
from crlflow.tasks.programs import Programs

BENT = (
    "The log values are not log1p of scaled counts, so the counts behind them could not be recovered. "
    "Programs are less sharp than on raw counts, and edges are not identified."
)


@dataclass(frozen=True)
class Factors(Factorisation):
    warnings: list[str]
    method: str


def environments(factors: Ref, names: list[str] | None = None) -> Environments:
    """The sample that scores, fit and graph work on."""
    return factors.load(Factors).environments(factors, names)


def run(draft: Draft, *, ingest: Ref, preprocess: Ref, programs: Ref, seed: int) -> Factors:
    screen, prepared = ingest.load(Screen), preprocess.load(Prepared)
    grouping = programs.load(Programs).modelled
    found, mapping = factorise(prepared, preprocess, assay_of(screen), grouping, draft, seed, fan_out)
    k = found.loadings.shape[1]
    if isinstance(mapping, CountMap):
        source = "Counts" if screen.scale == "counts" else "The counts recovered from the log values"
        method = (
            f"{source} were fitted by a negative-binomial {k}-factor model, its dimension chosen from the "
            "eigenvalues above the noise edge and the programs' own directions, with a floor for ambient "
            f"RNA, estimated at {mapping.model.ambient:.0%} of the mean profile."
        )
    elif screen.scale == "continuous":
        method = f"The measurements were projected on their {k}-dimensional principal subspace."
    else:
        method = f"The log values were reduced by {k}-component probabilistic PCA."
    warnings = [BENT] if screen.scale == "log" and not screen.counted else []
    return Factors(**vars(found), warnings=warnings, method=method)
