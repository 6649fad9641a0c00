"""`crlflow bench climb`: the default, the published model and the baselines on simulated vectors."""

from dataclasses import asdict, dataclass
from typing import Any

from crl_core.benchmarks.climb import MODELS, Truth, score_trial
from crl_core.simulation.mixtures import MixtureDesign, simulate_mixture
from crlflow.bench.climb_table import FIRST_SEED, table_row
from crlflow.bench.runner import Bench


@dataclass(frozen=True)
class Setting:
    """compared: the other models and the refits run too. Otherwise they do only under --full."""

    name: str
    design: MixtureDesign
    target: str
    compared: bool = True


SPARSE_TARGET = "MCC of the factors 0.95, median SHD at most 1"
SETTINGS = (
    Setting("Dense, 3 factors", MixtureDesign("dense", 3), "MCC of the noise 0.95, no graph called"),
    Setting("Dense, 5 factors", MixtureDesign("dense", 5), "MCC of the noise 0.88, no graph called"),
    Setting("Sparse, 3 factors", MixtureDesign("sparse", 3), SPARSE_TARGET),
    Setting("Sparse, 5 factors", MixtureDesign("sparse", 5), SPARSE_TARGET),
    Setting("Two dense layers, 3 factors", MixtureDesign("dense", 3, layers=2), "none", compared=False),
)
QUICK_SETTING, QUICK_MODELS = SETTINGS[2], ("default", "PCA", "untrained")
# For the default and for every other model. The paper has five runs of each.
SEEDS = {"quick": (1, 1), "default": (3, 1), "full": (5, 5)}


def run(bench: Bench) -> None:
    for setting in [QUICK_SETTING] if bench.size == "quick" else SETTINGS:
        compared = setting.compared or bench.size == "full"
        models = QUICK_MODELS if bench.size == "quick" else MODELS if compared else ("default",)
        wanted = [model for model in models if bench.wants(f"{setting.name}: {model}")]
        rows = [_row(bench, setting.design, model, compared) for model in wanted]
        bench.table(f"{setting.name} (target: {setting.target})", rows)


def _row(bench: Bench, design: MixtureDesign, model: str, again: bool) -> dict[str, Any]:
    seeds = range(FIRST_SEED, FIRST_SEED + SEEDS[bench.size][model != "default"])
    shared = {"design": asdict(design), "model": model, "again": again, "device": bench.device}
    return table_row(model, bench.trials(vector_trial, [shared | {"seed": seed} for seed in seeds]))


def vector_trial(design: dict[str, Any], model: str, seed: int, device: str, again: bool) -> dict[str, Any]:
    """One model on one simulation. iVAE is told each row's true mixture component."""
    sim = simulate_mixture(MixtureDesign(**design), seed)
    truth = Truth(sim.data, sim.factors, sim.noise, sim.model.graph, sim.counterfactual, sim.component)
    return score_trial(truth, model, seed, device, again)
