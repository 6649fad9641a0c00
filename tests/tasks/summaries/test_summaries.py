from itertools import combinations

import anndata
import numpy as np
import pandas as pd
import pytest

from crl_core.errors import InputError
from crlflow.api.prediction import predict
from crlflow.bench.interactions import norman
from crlflow.bench.pairs import REAL, source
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
    assert evaluation.headline["error_ratio"] < 0.9
    types = evaluation.interactions.set_index("combination")["type"]
    assert (types["A+B"], types["A+D"]) == ("redundancy", "suppression")
    assert any("are leads" in line for line in evaluation.warnings) != complete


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
    assert model.predictor.published and model.predictor.correction.gain < -0.25
    assert evaluation.headline["error_ratio"] < 0.6 and "cross-validated" in evaluation.verdict


@pytest.mark.parametrize("name", ["Norman", "Wessels"])
def test_real_screens_meet_their_targets(shared, name):
    target = REAL[name][1]
    with evaluated(source(shared, name)) as refs:
        evaluation = refs["evaluate"].load(Evaluation)
    overview = evaluation.overview.set_index("method")
    assert evaluation.headline["against_best"] < 1 and overview["error_ratio"]["crlflow"] <= target
    assert overview["correlation"]["crlflow"] > overview["correlation"]["additive"]


def test_the_network_predicts_the_double_knockouts_of_dream4(shared):
    ratios = []
    for number in (1, 2, 3):
        with evaluated(source(shared, f"DREAM4 {number}"), scale="continuous") as refs:
            assert (
                refs.metric("additive", "l2_without_targets").values < refs.metric("additive", "l2").values
            ).all()
            ratios.append(refs.evaluation.overview.set_index("method")["without_targets"]["crlflow"])
    assert np.mean(ratios) <= 0.68


def test_the_types_agree_with_normans(shared):
    row = norman(shared)["row"]
    assert row["agree"] >= 44 and row["synergies named"] >= 15 and row["suppressions called synergy"] <= 1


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
