"""Cells that differ from the controls for another reason than their perturbation."""

import numpy as np
import pandas as pd
import pytest
from sklearn.cluster import KMeans

from crl_core.errors import InputError
from crlflow import analyse, simulate
from crlflow.data.simulated.nuisances import HIT, NUISANCES, PLANTED, PLANTED_GENES, nuisance_screen
from crlflow.data.vocabulary import Screen
from crlflow.tasks.effects import Effects
from crlflow.tasks.preprocess import Prepared
from crlflow.tasks.programs import Programs


def effects_of(stages, screen, **settings):
    return stages(screen, until="effects", **settings)["effects"].load(Effects)


def active(effects):
    return set(effects.perturbations.query("active")["perturbation"])


def changes(effects):
    return effects.genes.set_index("gene")["log2_fold_change"].to_dict()


@pytest.mark.parametrize("name", NUISANCES)
def test_only_the_planted_effect_is_found(stages, name):
    refs = stages(nuisance_screen(name, NUISANCES[name][2][1], 0, planted=True), until="programs")
    effects = refs["effects"].load(Effects)
    assert active(effects) == {PLANTED} and refs["programs"].load(Programs).names == [PLANTED]
    assert effects.genes["gene"].isin(PLANTED_GENES).mean() > 0.8


def test_guides_vary_among_siblings_when_the_controls_have_no_names(stages):
    screen = nuisance_screen("guides", 0.1, 0, planted=True)
    screen.obs.loc[screen.obs["perturbation"] == "control", "guide"] = "control"
    assert active(effects_of(stages, screen)) == {PLANTED}


def test_wells_vary_among_the_controls_when_each_target_has_one(stages):
    screen = nuisance_screen("wells", 0.1, 0, planted=True)
    first = screen.obs.groupby("perturbation")["sample"].transform("first")
    screen = screen[(screen.obs["sample"] == first) | (screen.obs["perturbation"] == "control")].copy()
    assert active(effects_of(stages, screen)) == {PLANTED}


def test_a_design_without_replicates_is_refused_unless_the_user_vouches_for_it(stages):
    screen = nuisance_screen("wells", 0, 0, planted=True)
    screen.obs["sample"] = screen.obs.groupby("perturbation")["sample"].transform("first")
    with pytest.raises(InputError, match="values of 'sample' without controls or replicates"):
        effects_of(stages, screen)
    assert active(effects_of(stages, screen, batch="")) == {PLANTED}


def test_a_target_alone_in_one_of_two_lanes_is_not_tested(stages):
    screen = nuisance_screen("lone lane", 0.2, 0, planted=True)
    screen = screen[screen.obs["orig.ident"].isin(["lane0", "lane3"])].copy()
    refs = stages(screen, until="effects")
    effects = refs["effects"].load(Effects)
    assert active(effects) == {PLANTED} and "T0" not in set(effects.perturbations["perturbation"])
    assert "too few cells to test 'T0'" in refs["preprocess"].load(Prepared).warnings[-1]


def test_a_treatment_without_controls_is_left_out(stages):
    screen = nuisance_screen("treatments", 0.3, 0, planted=True)
    screen = screen[(screen.obs["perturbation"] != "control") | (screen.obs["treatment"] == "vehicle")].copy()
    refs = stages(screen, until="effects")
    assert active(refs["effects"].load(Effects)) == {PLANTED}
    dropped = {"no controls with the same treatment": (screen.obs["treatment"] == "drug").sum()}
    assert refs["preprocess"].load(Prepared).filtering.dropped == dropped


@pytest.mark.parametrize("column", ["leiden", "cell_type"])
def test_a_change_of_composition_is_reported_as_that(stages, column):
    screen = nuisance_screen("cell types", 0.5, 0, planted=True)
    screen.obs = screen.obs.rename(columns={"leiden": column})
    effects = effects_of(stages, screen)
    assert active(effects) == {PLANTED}
    assert [name for name, check, _ in effects.checks if check == "changes the mix of cell types"] == HIT


def test_clusters_that_follow_the_perturbations_do_not_take_their_effects_away(stages):
    screen = simulate("screen", seed=0, n_programs=3, n_cells=300, n_controls=600, n_genes=200)
    plain = changes(effects_of(stages, screen))
    screen.obs["leiden"] = KMeans(5, random_state=0).fit_predict(screen.obsm["latents"]).astype(str)
    assert changes(effects_of(stages, screen)) == plain


def test_a_cluster_of_one_targets_own_is_its_effect(stages):
    screen = nuisance_screen("shallow counts", 1, 0, planted=True)
    screen.obs["leiden"] = (screen.obs["perturbation"] == PLANTED).astype(int).astype(str)
    assert active(effects_of(stages, screen)) == {PLANTED}


@pytest.mark.parametrize(("base", "decimals"), [(np.e, 7), (2, 7), (10, 7), (2, 3)])
def test_logarithms_in_any_base_give_what_their_counts_give(stages, base, decimals):
    screen = nuisance_screen("shallow counts", 0.7, 0, planted=True)
    mean = np.where(screen.obs["perturbation"] == "T3", 100, 400)
    screen.X[:, -1] = np.random.default_rng(0).poisson(mean * screen.X.sum(axis=1) / 450)
    counted = effects_of(stages, screen)
    screen.X = (np.log1p(1e4 * screen.X / screen.X.sum(axis=1, keepdims=True)) / np.log(base)).round(decimals)
    logged = effects_of(stages, screen)
    assert active(logged) == {"T3", PLANTED}
    assert logged.genes.query("perturbation == 'T3'")["gene"].tolist() == ["G199"]
    assert changes(logged) == pytest.approx(changes(counted), abs=0.02)
    assert np.mean([changes(logged)[gene] for gene in PLANTED_GENES]) == pytest.approx(1, abs=0.1)


def test_logarithms_of_corrected_counts_are_normalised_anew(stages):
    screen = nuisance_screen("shallow counts", 0.7, 0, planted=True)
    corrected = screen.X * np.random.default_rng(0).uniform(0.7, 1, screen.shape)
    screen.X = np.log2(1 + 1e4 * corrected / corrected.sum(axis=1, keepdims=True))
    effects = effects_of(stages, screen)
    assert active(effects) == {PLANTED}
    assert np.mean([changes(effects)[gene] for gene in PLANTED_GENES]) == pytest.approx(1, abs=0.1)


def test_cells_that_only_yielded_fewer_molecules_show_no_effect(stages):
    screen = simulate(
        "screen", seed=2, n_programs=2, n_active=2, n_inert=4, n_controls=2000, n_genes=300, knockdown=0.0
    )
    truth, counts = screen.uns["perturbations"]["program"], screen.X.toarray().astype(int)
    thinned = (screen.obs["perturbation"] == truth.idxmin()).to_numpy()
    counts[thinned] = np.random.default_rng(0).binomial(counts[thinned], 0.5)
    screen.X = counts.astype(np.float32)
    assert active(effects_of(stages, screen)) == set(truth.index[truth >= 0])


def test_copies_are_counted_and_chance_twins_stay(stages):
    screen = nuisance_screen("copies", 1.0, 0)
    receipt = stages(screen, until="ingest")["ingest"].load(Screen).receipt
    assert receipt.dropped_cells == {"a copy of another cell": len(screen) // 2}
    panel = nuisance_screen("copies", 0, 0)[:, :4].copy()
    assert len(np.unique(panel.X, axis=0)) < len(panel) / 2
    assert (
        "a copy of another cell"
        not in stages(panel, until="ingest")["ingest"].load(Screen).receipt.dropped_cells
    )


def test_targets_with_genes_of_their_own_are_never_united(stages):
    screen = nuisance_screen("copies", 0, 0)
    target = np.arange(len(screen)) // 80
    screen.obs["perturbation"] = np.where(target < 25, np.char.add("K", target.astype(str)), "control")
    screen.X = np.random.default_rng(0).poisson(np.where(target[:, None] == np.arange(200) // 8, 9.0, 3.0))
    programs = stages(screen, until="programs")["programs"].load(Programs)
    left_over = [name for name, check, _ in programs.checks if check == "has no program"]
    assert programs.members["program"].is_unique and len(programs.members) + len(left_over) == 25


def test_a_pathway_is_named_only_for_genes_that_changed(tmp_path):
    screen, rng = nuisance_screen("copies", 0, 0, planted=True), np.random.default_rng(0)
    screen.obs["perturbation"] = screen.obs["perturbation"].replace({"T0": "G100"})
    # The targeted gene follows a pathway among the controls, and its knockdown leaves the pathway alone.
    rate = np.full(screen.shape, 3.0)
    rate[:, 100:115] *= rng.lognormal(0, 0.6, (len(screen), 1))
    rate[screen.obs["perturbation"] == "G100", 100] /= 3
    rate[screen.obs["perturbation"] == PLANTED, :10] *= 2
    screen.X = rng.poisson(rate).astype(np.float32)
    sets = {"beside": screen.var_names[100:115], "moved": PLANTED_GENES}
    (tmp_path / "sets.gmt").write_text(
        "".join("\t".join([n, "", *genes]) + "\n" for n, genes in sets.items())
    )
    result = analyse(
        screen,
        gene_sets=tmp_path / "sets.gmt",
        out=tmp_path / "out",
        cache=tmp_path,
        no_track=True,
        no_umap=True,
        workers=1,
    )
    assert set(pd.read_csv(tmp_path / "out/enrichment.csv")["gene_set"]) == {"moved"}
    assert set(result.perturbations["program"].dropna()) >= {"G100", PLANTED}


def test_the_wells_of_an_arrayed_screen_are_known_by_their_replicate(stages):
    screen = nuisance_screen("wells", 0.15, 0, planted=True)
    replicate = screen.obs.groupby("perturbation")["sample"].transform(lambda well: well.factorize()[0])
    screen.obs = screen.obs.drop(columns="sample").assign(replicate=replicate)
    assert active(effects_of(stages, screen[replicate < 3].copy())) == {PLANTED}


def test_a_longer_name_for_the_wells_is_recognised(stages):
    screen = nuisance_screen("wells", 0.15, 0, planted=True)
    screen.obs = screen.obs.rename(columns={"sample": "HTO_classification"})
    assert active(effects_of(stages, screen)) == {PLANTED}


def test_a_stimulus_that_only_the_perturbed_cells_got_is_refused(stages):
    screen = nuisance_screen("copies", 0, 0, planted=True)
    is_control = screen.obs["perturbation"] == "control"
    screen.obs["treatment"] = np.where(is_control, "DMSO", "IFNg")
    with pytest.raises(InputError, match="no controls with the same treatment"):
        effects_of(stages, screen)
    screen.obs["treatment"] = np.where(is_control, "control", "knockout")
    screen.obs["condition_cell_type"] = screen.obs["perturbation"].astype(str) + "_K562"
    screen.obs["Time"] = np.arange(len(screen)) // 3
    assert active(effects_of(stages, screen)) == {PLANTED}


def test_a_type_that_no_control_has_is_reported_for_its_target_alone(stages):
    screen = nuisance_screen("copies", 0, 0)
    turned = (screen.obs["perturbation"] == "T1") & (np.arange(len(screen)) % 3 > 0)
    screen.obs["cell_type"] = np.where(turned, "erythroid", "progenitor")
    ((name, _, detail),) = effects_of(stages, screen).checks
    assert name == "T1" and "erythroid holds 67% of its cells, against 0%" in detail


def test_clusters_of_one_population_invent_no_genes(stages):
    screen, rng = nuisance_screen("copies", 0, 0, planted=True), np.random.default_rng(1)
    rate = 3 * np.exp(0.4 * rng.normal(size=(len(screen), 1)) * (np.arange(200) < 40))
    rate[screen.obs["perturbation"] == PLANTED, :10] *= 2
    screen.X = rng.poisson(rate).astype(np.float32)
    screen.obs["leiden"] = KMeans(5, random_state=0).fit_predict(np.log1p(screen.X)).astype(str)
    assert set(changes(effects_of(stages, screen))) == set(PLANTED_GENES)


def test_wells_make_no_interaction(tmp_path):
    screen, rng = nuisance_screen("wells", 0.15, 0), np.random.default_rng(0)
    screen.obs["perturbation"] = screen.obs["perturbation"].replace({"T4": "T0+T1", "T5": "T2+T3"})
    for single in range(4):
        cells = screen.obs["perturbation"].str.contains(f"T{single}").to_numpy()
        screen.X[cells, 10 * single : 10 * single + 10] += rng.poisson(3, (cells.sum(), 10))
    analyse(screen, out=tmp_path / "out", cache=tmp_path, no_track=True, no_umap=True, workers=1)
    table = pd.read_csv(tmp_path / "out/interactions.csv")
    assert table["kind"].tolist() == ["within noise"] * 2 and table["q_value"].min() > 0.05
