"""The stages preprocess and effects, on screens with planted effects and planted faults."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse, stats

from crl_core.errors import InputError
from crl_core.preprocessing import preparation
from crlflow import simulate
from crlflow.tasks.effects import Effects
from crlflow.tasks.preprocess import Prepared


def labelled(cells, batch=None):
    obs = pd.DataFrame({"perturbation": np.repeat(list(cells), list(cells.values()))}).rename(index=str)
    return obs if batch is None else obs.assign(batch=batch)


def counted(obs, log_change=0.0, n_genes=40, rate=8.0):
    rng = np.random.default_rng(0)
    mean = rate * rng.lognormal(0, 0.3, (len(obs), 1)) * np.exp(log_change + np.zeros(n_genes))
    var = pd.DataFrame(index=[f"G{gene}" for gene in range(n_genes)])
    return AnnData(sparse.csr_matrix(rng.poisson(mean).astype(np.float32)), obs=obs, var=var)


def where(obs, name):
    return (obs["perturbation"] == name).to_numpy()[:, None]


def results(refs):
    effects = refs["effects"].load(Effects)
    active = set(effects.perturbations.query("active")["perturbation"])
    return effects, active, {row[:2] for row in effects.checks}


@pytest.mark.parametrize("scale", ["counts", "log"])
def test_fold_changes_are_true_and_own_genes_are_checked(stages, scale):
    obs = labelled({"control": 600, "G0": 300, "G1": 300})
    screen = counted(obs, where(obs, "G0") * np.log(2) * (np.eye(40)[5] - 2 * np.eye(40)[0]))
    if scale == "log":
        counts = screen.X.toarray()
        screen.X = np.log1p(8 * counts / counts[:, 6:].mean(axis=1, keepdims=True))
    effects, active, checks = results(stages(screen, until="effects", scale=scale))
    assert active == {"G0"}
    changes = effects.genes.set_index("gene")["log2_fold_change"].to_dict()
    assert changes == pytest.approx({"G0": -2, "G5": 1}, abs=0.15)
    assert checks == {("G1", "own gene did not move")}


def test_depth_batch_and_covariates_make_no_effect(stages):
    rng = np.random.default_rng(1)
    obs = labelled({"control": 600, "shallow": 200, "lopsided": 200, "cycling": 200})
    second = np.where(where(obs, "lopsided")[:, 0], True, rng.random(1200) < 0.3)
    obs = obs.assign(
        batch=np.where(second, "b", "a"), cycle=rng.normal(size=1200) + where(obs, "cycling")[:, 0]
    )
    change = np.outer(second, rng.normal(0, 0.4, 40)) + np.outer(obs["cycle"], rng.normal(0, 0.1, 40))
    screen = counted(obs, change - 0.5 * where(obs, "shallow"))
    _, active, checks = results(stages(screen, until="effects", covariates=["cycle"]))
    assert active == set()
    assert checks == {("lopsided", "confounded with batch"), ("shallow", "confounded with depth")}
    assert results(stages(screen, until="effects"))[1] == {"cycling"}


def test_a_depth_column_reveals_a_change_of_the_whole_panel(stages):
    obs = labelled({"control": 300, "A": 200}).assign(molecules=10_000.0)
    effects, _, _ = results(
        stages(counted(obs, np.log(2) * where(obs, "A"), 23), "effects", depth="molecules")
    )
    assert effects.genes["log2_fold_change"].tolist() == pytest.approx([1] * 23, abs=0.2)


def test_a_batch_without_controls_is_left_out(stages):
    obs = labelled({"control": 200, "A": 300, "B": 100}, ["a"] * 450 + ["b"] * 150)
    refs = stages(counted(obs, np.outer(obs["batch"] == "b", np.linspace(-1, 1, 40))), until="effects")
    assert list(refs["preprocess"].load(Prepared).filtering.dropped.values()) == [50, 100]
    assert results(refs)[1] == set()


def test_many_small_batches_do_not_look_like_a_change_of_covariance(stages):
    obs = labelled({"control": 300, "A": 900}, [f"b{cell % 60}" for cell in range(1200)])
    assert results(stages(counted(obs), until="effects"))[1] == set()


def test_filters_count_what_they_drop_and_refuse_to_drop_everything(stages):
    obs = labelled({"control": 100, "A": 100})
    change = np.zeros((200, 40))
    change[:3], change[3:8, 0] = -3, 4
    screen = counted(obs, change, rate=30)
    screen.var_names = ["MT-CO1", *screen.var_names[1:]]
    prepared = stages(screen, until="preprocess")["preprocess"].load(Prepared)
    assert list(prepared.filtering.dropped.values()) == [3, 5]
    assert set(prepared.layout.condition[:8]) == {""}
    unfiltered = stages(screen, until="preprocess", min_depth=0, max_mito=1)["preprocess"].load(Prepared)
    assert unfiltered.filtering.dropped == {}
    with pytest.raises(InputError, match="Lower --min-depth"):
        stages(screen, until="preprocess", min_depth=1e6)


def test_filters_warn_when_they_select_among_a_perturbations_cells_or_have_nothing_to_go_on(stages):
    obs = labelled({"control": 200, "A": 60})
    screen = counted(obs, -3 * (np.arange(260) >= 230)[:, None], rate=30)
    thinned, idle = stages(screen, until="preprocess", max_mito=0.1)["preprocess"].load(Prepared).warnings
    assert "of the cells of 'A'," in thinned
    assert "--max-mito did nothing" in idle


def test_a_covariate_that_no_control_varies_in_makes_no_effect(stages):
    obs = labelled({"control": 200, "A": 100, "B": 100})
    obs["dose"] = 1.0 + (np.arange(400) >= 250)
    screen = counted(obs, np.outer(obs["dose"], np.linspace(-0.5, 0.5, 40)))
    refs = stages(screen, until="effects", covariates=["dose"])
    assert results(refs)[1] == set()
    assert refs["preprocess"].load(Prepared).filtering.dropped == {"no controls with the same dose": 150}
    screen.obs["dose"] = np.where(np.arange(400) < 210, 0, np.arange(400.0))
    with pytest.raises(InputError, match="no controls with the same dose"):
        stages(screen, until="effects", covariates=["dose"])


def test_fold_changes_hold_where_a_covariate_lowers_the_gene(stages):
    obs = labelled({"control": 1500, "A": 400})
    obs["cycle"] = np.random.default_rng(1).normal(size=1900) + 2 * where(obs, "A")[:, 0]
    change = (np.log(2) * where(obs, "A") - 0.6 * obs[["cycle"]].to_numpy()) * np.eye(40)[0]
    genes = results(stages(counted(obs, change), until="effects", covariates=["cycle"]))[0].genes
    assert genes.set_index("gene")["log2_fold_change"]["G0"] == pytest.approx(1, abs=0.25)


def test_one_wild_control_cell_does_not_turn_a_fold_change_around(stages):
    obs = labelled({"control": 1000, "A": 200})
    change = np.log(4) * where(obs, "A") * np.eye(40)[0]
    change[0] = np.where(np.arange(40) == 0, 4, -2.5)
    genes = results(stages(counted(obs, change, rate=30), until="effects"))[0].genes
    assert 1 < genes.set_index("gene")["log2_fold_change"]["G0"] < 2


def test_a_shallow_target_is_flagged_and_keeps_its_effect(stages):
    obs = labelled({"control": 200, "shallow": 100, "level": 100})
    screen = counted(obs, ~where(obs, "control") * np.eye(40)[0] - np.log(2) * where(obs, "shallow"))
    _, active, checks = results(stages(screen, until="effects"))
    assert (active, checks) == ({"shallow", "level"}, {("shallow", "confounded with depth")})


def test_a_gene_that_alone_responds_survives_selection_sampling_and_reduction(stages, monkeypatch):
    monkeypatch.setattr(preparation, "MOST_GENES", 100)
    monkeypatch.setattr(preparation, "SAMPLE_CELLS", (800, 800))
    monkeypatch.setattr(preparation, "HELD_VALUES", 15_000)
    monkeypatch.setattr("crlflow.data.cache.matrices.CHUNK_VALUES", 30_000)
    rng = np.random.default_rng(2)
    obs = labelled({"control": 1000, "A": 30, "B": 1000})
    nuisance = rng.normal(size=(2030, 40)) @ rng.normal(0, 0.08, (40, 200)) * (np.arange(200) > 0)
    screen = counted(obs, nuisance + where(obs, "A") * np.eye(200)[0], 200)
    refs = stages(screen, until="effects")
    prepared, (effects, active, _) = refs["preprocess"].load(Prepared), results(refs)
    assert active == {"A"}
    assert prepared.genes[0] == 0
    assert effects.perturbations["effect"][0] > 2
    assert np.array_equal(
        refs["preprocess"].matrix("values").read(slice(None)), screen.X[:, prepared.genes].toarray()
    )


def test_measured_pairs_change_nothing(stages):
    obs = labelled({"control": 200, "A": 100, "B": 100, "A+B": 100})
    screen = counted(obs, where(obs, "A") * np.eye(40)[0] + where(obs, "A+B") * np.linspace(-2, 2, 40))
    with_pairs, without = (results(stages(s, until="effects"))[0] for s in (screen, screen[:400].copy()))
    pd.testing.assert_frame_equal(with_pairs.perturbations, without.perturbations, rtol=1e-3)


def test_hs2_lowers_globins_and_raises_nothing(stages, shared):
    effects, active, _ = results(stages(shared / "schraivogel2020.h5ad", until="effects"))
    changed = effects.genes.query("perturbation == 'HS2'")
    assert len(active) >= 12
    assert changed["gene"].iloc[0] == "HBE1"
    assert (changed["log2_fold_change"] < 0).all()


def test_one_gene_without_depth_is_refused(stages):
    with pytest.raises(InputError, match="--depth"):
        stages(counted(labelled({"control": 50, "A": 50}), n_genes=1), until="preprocess", scale="counts")


def test_few_controls_are_warned_of(stages):
    data = simulate("screen", n_programs=1, n_controls=25, n_cells=25, n_genes=60)
    (warning,) = stages(data, until="effects")["effects"].load(Effects).warnings
    assert "only 25 control cells" in warning


@pytest.mark.parametrize("scale", ["counts", "continuous"])
def test_a_screen_of_controls_alone_is_reduced_and_has_no_effects(stages, scale):
    refs = stages(counted(labelled({"control": 100})), "factors", method="climb", scale=scale)
    assert results(refs)[0].perturbations.empty
    assert refs["factors"].matrix("coordinates").read(slice(None)).std(axis=0).all()


def test_gene_calls_are_those_of_benjamini_and_hochberg(stages):
    obs = labelled({"control": 300, "A": 200})
    refs = stages(counted(obs, where(obs, "A") * np.linspace(-0.15, 0.15, 40)), until="effects")
    z = refs["preprocess"].matrix("gene_z").read(slice(None))[0].astype(float)
    q = pd.Series(stats.false_discovery_control(2 * stats.norm.sf(np.abs(z)))).rename(lambda gene: f"G{gene}")
    called = results(refs)[0].genes.set_index("gene")["q_value"]
    assert 5 < len(called) < 35
    assert called.to_dict() == pytest.approx(q[q <= 0.01].to_dict())
    assert called.is_monotonic_increasing
