from itertools import combinations

import anndata
import numpy as np
import pandas as pd
import pytest

from crl_core.errors import InputError
from crlflow.api.prediction import predict
from crlflow.bench.pairs import SUMMARIES, most_expressed
from crlflow.bench.stages import evaluated
from crlflow.data.results.model import load_model
from crlflow.tasks.effects import Effects
from crlflow.tasks.evaluate.scorecard import Evaluation
from crlflow.tasks.programs import Programs


def summary(complete):
    """A, B and C (opposed) on one program, D and E on another, F inert. Pairs make 0.6 of the sum."""
    rng = np.random.default_rng(0)
    first, second = rng.normal(0, 0.6, (2, 300)) * (rng.random((2, 300)) < 0.3)
    effects = dict(zip("ABCDEF", [first, 0.8 * first, -0.7 * first, second, second, 0 * first], strict=True))
    effects |= {f"{a}+{b}": 0.6 * (effects[a] + effects[b]) for a, b in combinations("ABCDE", 2)}
    values = 4 + np.vstack([0 * first, *effects.values()]) + rng.normal(0, 0.1, (1 + len(effects), 300))
    values[0] = 4
    obs = pd.DataFrame({"perturbation": ["control", *effects]}).rename(index=str)
    if not complete:
        return anndata.AnnData(values, obs=obs)
    return anndata.AnnData(
        values,
        obs=obs.assign(n_cells=[10_000] + [100] * len(effects)),
        layers={"variance": np.ones(values.shape)},
    )


@pytest.fixture(scope="module")
def analysed():
    with evaluated(summary(True), scale="log") as complete, evaluated(summary(False), scale="log") as bare:
        yield {True: complete, False: bare}


@pytest.mark.parametrize("complete", [True, False])
def test_a_summary_gives_programs_and_says_what_it_cannot_support(analysed, complete):
    refs = analysed[complete]
    effects, programs = refs["effects"].load(Effects), refs["programs"].load(Programs)
    evaluation = refs["evaluate"].load(Evaluation)
    table, members = effects.perturbations, programs.members.set_index("perturbation")
    assert "".join(table["perturbation"][table["active"]]) == "ABCDE"
    assert table["q_value"].notna().all() == complete == (not effects.genes.empty)
    assert sorted("".join(sorted(group)) for group in members.groupby("program").groups.values()) == [
        "ABC",
        "DE",
    ]
    assert members["sign"].to_dict() == {"A": 1, "B": 1, "C": -1, "D": 1, "E": 1}
    assert list(programs.genes.loadings) == ["gene", *programs.names]
    assert "need single cells" in effects.warnings[0]
    assert ("shape that noise lacks" in effects.warnings[-1]) != complete
    assert ("ceiling is unknown" in evaluation.verdict) != complete
    assert evaluation.headline["error_ratio"] < 0.7


def test_the_rows_of_pairs_do_not_reach_the_predictor(analysed):
    spoiled = summary(True)
    pair = spoiled.obs["perturbation"].str.contains("+", regex=False).to_numpy()
    spoiled.obs["n_cells"] = spoiled.obs["n_cells"].mask(pair)
    spoiled.X[pair], spoiled.layers["variance"][pair] = -1, 9
    with evaluated(spoiled, scale="log") as refs:
        first, second = (predict(r["extrapolate"].files, all_pairs=True) for r in (refs, analysed[True]))
    np.testing.assert_array_equal(first.X, second.X)
    np.testing.assert_array_equal(first.layers["upper"], second.layers["upper"])


def test_learning_from_pairs_is_cross_validated_and_mends_the_published_rule():
    with evaluated(summary(True), scale="log", variant="published", learn_from_pairs=True) as refs:
        evaluation, model = refs["evaluate"].load(Evaluation), load_model(refs["extrapolate"].files)
    assert model.predictor.published and model.predictor.correction.gain == pytest.approx(-0.4, abs=0.05)
    assert evaluation.headline["error_ratio"] < 0.6 and "cross-validated" in evaluation.verdict


@pytest.mark.parametrize("name", SUMMARIES)
def test_real_screens_meet_their_targets(shared, name):
    target, genes = SUMMARIES[name]
    with evaluated(most_expressed(shared / name, genes)) as refs:
        evaluation = refs["evaluate"].load(Evaluation)
    overview = evaluation.overview.set_index("method")
    assert evaluation.headline["beats_baseline"] and overview["error_ratio"]["crlflow"] <= target
    assert overview["correlation"]["crlflow"] > overview["correlation"]["additive"]


@pytest.mark.parametrize(("singles", "genes"), [(2, 100), (4, 100), (30, 2000)])
def test_noise_without_variances_is_not_active(stages, singles, genes):
    rng = np.random.default_rng(0)
    sd = np.outer(rng.uniform(0.05, 0.2, singles + 1), rng.lognormal(0, 0.3, genes))
    obs = pd.DataFrame({"perturbation": ["control", *(f"S{n}x" for n in range(singles))]}).rename(index=str)
    refs = stages(anndata.AnnData(rng.normal(4, sd), obs=obs), until="programs", scale="log")
    assert not refs["effects"].load(Effects).perturbations["active"].any()


def test_rows_from_another_study_than_the_controls_are_refused(stages):
    mixed = summary(True)
    mixed.obs["dataset"] = np.where(mixed.obs["perturbation"].isin(["D", "E"]), "theirs", "ours")
    with pytest.raises(InputError, match="--where dataset=ours"):
        stages(mixed, until="ingest", scale="log")
