"""Replicates as the unit of inference: bulk samples, and cultures of single cells."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import crlflow
from crlflow.data.simulated.cultures import cultured_screen
from crlflow.data.simulated.nuisances import PLANTED, PLANTED_GENES
from crlflow.tasks.effects import Effects
from crlflow.tasks.programs import Programs

RUN = {"no_track": True, "no_umap": True, "workers": 1, "progress": False}


def bulk(replicates=3, paired=False, seed=0):
    return cultured_screen(seed, replicates, targets=3, factors=0, paired=paired, bulk=True, planted=True)


@pytest.fixture
def effects(stages):
    def run(screen, **flags):
        ref = stages(screen, "effects", **flags)["effects"]
        return ref.load(Effects), ad.read_h5ad(ref.files / "effects.h5ad")

    return run


def active(found):
    return found.perturbations.query("active")["perturbation"].tolist()


@pytest.mark.parametrize(
    "scale",
    [
        lambda x: x,
        lambda x: np.log2(x + 1),
        lambda x: np.log1p(x / x.sum(axis=1, keepdims=True) * 1e6),
        lambda x: np.log2((x + 0.5) / x.sum(axis=1, keepdims=True) * 1e4),
    ],
)
def test_bulk_fold_changes_are_in_log2_on_any_scale(effects, scale):
    screen = bulk()
    screen.X = scale(screen.X)
    found, table = effects(screen)
    assert active(found) == [PLANTED]
    assert table[PLANTED, PLANTED_GENES].X.mean() == pytest.approx(1, abs=0.2)
    assert np.nanstd(table["T0"].X / table["T0"].layers["se"]) == pytest.approx(1, abs=0.12)


def test_a_day_that_all_conditions_share_is_a_block(effects):
    screen = bulk(paired=True)
    screen.X = np.rint(screen.X * np.random.default_rng(0).lognormal(0, 0.5, (3, 2000))[np.arange(15) % 3])
    assert active(effects(screen)[0]) == []
    assert active(effects(screen, replicate="culture")[0]) == [PLANTED]


def test_repeated_measurements_of_one_culture_count_once(effects):
    screen, rng = bulk(), np.random.default_rng(0)
    halves = rng.binomial(screen.X.astype(int), 0.5)
    obs = pd.concat([screen.obs] * 2, ignore_index=True).rename(index=str)
    twice = ad.AnnData(np.vstack([halves, screen.X - halves]).astype("f"), obs=obs, var=screen.var)
    once = effects(screen)[1].layers["se"]
    np.testing.assert_allclose(effects(twice, replicate="culture")[1].layers["se"], once, rtol=1e-4)
    twice.obs = twice.obs.rename(columns={"culture": "clone"})
    np.testing.assert_allclose(effects(twice)[1].layers["se"], once, rtol=1e-4)


def test_samples_in_a_batch_without_controls_are_not_tested(cache):
    screen = bulk()
    screen.obs["batch"] = np.where(screen.obs["perturbation"] == "T0", "late", "early")
    screen.X[(screen.obs["batch"] == "late").to_numpy(), :500] *= 3
    result = crlflow.analyse(screen, cache=cache, **RUN)
    assert np.isnan(result.effects["T0"].X).all() and "T0" not in set(result.genes["perturbation"])
    assert any("'T0' are confounded with 'batch'" in line for line in result.summary["warnings"])
    assert "could not be tested" in result.summary["trust"]["effects"]


def test_a_measured_covariate_is_allowed_for(effects):
    screen, rng = bulk(4), np.random.default_rng(0)
    screen.obs["quality"] = rng.normal(size=len(screen)) + 3 * (screen.obs["perturbation"] == "T1")
    screen.X = rng.poisson(
        screen.X * np.exp(np.outer(screen.obs["quality"], rng.normal(0, 0.3, 2000)))
    ).astype("f")
    assert active(effects(screen, covariates="quality")[0]) == [PLANTED]


@pytest.mark.parametrize("replicated", [False, True])
def test_log_ratios_need_no_controls_on_the_users_word(cache, replicated):
    rng, names = np.random.default_rng(0), np.repeat(list("ABCDEF"), 3 if replicated else 1)
    ratios = rng.normal(0, 0.1, (len(names), 200))
    ratios[np.isin(names, ["A", "B"]), :40] += 2
    screen = ad.AnnData(ratios, obs=pd.DataFrame({"perturbation": names}).rename(index=str))
    with pytest.raises(crlflow.InputError, match="--ratios"):
        crlflow.analyse(screen, cache=cache, **RUN)
    result = crlflow.analyse(screen, ratios=True, cache=cache, **RUN)
    assert result.perturbations["program"].notna().tolist() == [True, True, False, False, False, False]
    assert result.effects["A"].X[0, :10].mean() == pytest.approx(2, abs=0.1)
    assert np.isnan(result.effects.layers["q_value"]).all() != replicated


@pytest.mark.parametrize(("paired", "factors"), [(True, 0), (True, 1), (False, 3)])
def test_cultures_of_cells_make_no_effect(effects, paired, factors):
    for seed in range(3):
        screen = cultured_screen(seed, 3, targets=5, factors=factors, paired=paired, bulk=False, planted=True)
        assert active(effects(screen, replicate="culture")[0]) == [PLANTED]
    assert len(active(effects(screen)[0])) > 2


def test_a_recognised_replicate_that_varies_along_one_program_is_no_effect(effects):
    for seed in range(6):
        screen = cultured_screen(seed, 3, targets=1, factors=1, paired=True, bulk=False)
        screen.obs = screen.obs.rename(columns={"culture": "replicate"})
        assert active(effects(screen)[0]) == []


@pytest.mark.parametrize("is_bulk", [False, True])
def test_replicates_that_cannot_answer_are_refused(stages, is_bulk):
    screen = cultured_screen(0, 3, targets=2, factors=0, paired=True, bulk=is_bulk)
    culture, is_target = screen.obs["culture"], screen.obs["perturbation"] == "T1"
    for values, message in [
        (culture.mask(is_target, "own"), "'T1' is confounded with a replicate"),
        ("c0", "one value"),
    ]:
        screen.obs["culture"] = values
        with pytest.raises(crlflow.InputError, match=message):
            stages(screen, "ingest", replicate="culture")


def test_a_few_single_cells_are_not_taken_for_samples(stages):
    screen = cultured_screen(0, 3, targets=2, factors=0, paired=True, bulk=False)[::100].copy()
    with pytest.raises(crlflow.InputError, match=r"usable control cells.*--replicate"):
        stages(screen, "ingest")


def test_the_hypoxia_pathway_in_worms(shared, cache):
    result = crlflow.analyse(shared / "angeles2018.h5ad", cache=cache, **RUN)
    program = result.perturbations.set_index("perturbation")["program"]
    assert program["egl-9"] == program["rhy-1"] != program["fog-2"]
    assert result.genes.set_index(["perturbation", "gene"])["log2_fold_change"]["egl-9", "nhr-57"] > 3
    assert set(result.evaluation["combination"]) == {"egl-9+hif-1", "egl-9+vhl-1"}
    cells = result.cells
    activity = (
        pd.Series(cells.obsm["X_crl_activity"][:, 0]).groupby(cells.obs["crl_condition"].to_numpy()).mean()
    )
    assert abs(activity["rhy-1"]) > 5 * abs(activity["hif-1"])


def test_a_plate_with_many_wells_of_two_controls_is_bulk(effects):
    screen = cultured_screen(0, 24, targets=8, factors=0, paired=False, bulk=True, planted=True)
    is_reference = screen.obs["perturbation"].isin(["control", PLANTED])
    found = effects(screen[is_reference | (np.arange(len(screen)) % 24 < 3)].copy())[0]
    assert len(found.perturbations) == 9 and active(found) == [PLANTED]


def test_ratios_with_variances_keep_their_base_and_cells_are_no_ratios(effects):
    obs = pd.DataFrame({"perturbation": ["A", "B"], "n_cells": 50}).rename(index=str)
    summary = ad.AnnData(np.eye(2, 30) - 0.1, obs=obs, layers={"variance": np.ones((2, 30))})
    assert effects(summary, ratios=True)[1].X[0, 0] == pytest.approx(0.9)
    with pytest.raises(crlflow.InputError, match="expression of single cells"):
        effects(cultured_screen(0, 3, targets=2, factors=0, paired=True, bulk=False), ratios=True)


def test_samples_of_a_treatment_without_controls_are_left_out(effects):
    screen = bulk(4)
    treated = (np.arange(len(screen)) % 4 > 1) & (screen.obs["perturbation"] != "control")
    screen.obs["treatment"] = np.where(treated, "LPS", "none")
    assert effects(screen)[0].perturbations["n_cells"].tolist() == [2, 2, 2, 2]


def test_a_target_that_moves_only_itself_joins_no_program(stages):
    rng, target = np.random.default_rng(0), np.repeat(np.arange(11), 3)
    changes = np.zeros((11, 1000))
    changes[:5] = rng.choice([-1, 0, 1], (5, 1000), p=[0.03, 0.94, 0.03]) * (np.arange(1000) >= 10)
    changes[range(10), range(10)] = -2.3
    counts = rng.poisson(200 * 2 ** changes[target] * rng.gamma(50, 0.02, (33, 1000))).astype(np.float32)
    genes = pd.DataFrame(index=[f"G{number}" for number in range(1000)])
    obs = pd.DataFrame({"perturbation": np.array([*genes.index[:10], "control"])[target]}).rename(index=str)
    programs = stages(ad.AnnData(counts, obs, genes), "programs")["programs"].load(Programs)
    assert sorted(programs.names) == list(genes.index[:10])
