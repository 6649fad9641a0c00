import anndata
import numpy as np
import pytest

from crl_core.errors import InputError
from crlflow.api.simulation import simulate
from crlflow.data.simulated.screens import PRESETS, simulate_screen, thin_controls


def regression(latents, target, parents):
    design = np.column_stack([latents[:, parents], np.ones(len(latents))])
    coefficients = np.linalg.lstsq(design, latents[:, target])[0]
    return coefficients[:-1], np.var(latents[:, target] - design @ coefficients)


@pytest.mark.parametrize(("kind", "gain", "variance"), [("hard", 0, 0.25), ("soft", 0.5, 1), ("shift", 1, 1)])
def test_responders_follow_the_stated_intervention(kind, gain, variance):
    screen = simulate_screen(0, intervention=kind, n_genes=5, n_cells=4000, n_controls=4000, n_programs=4)
    graph, latents, obs = screen.uns["graph"], screen.obsm["latents"], screen.obs
    node = graph.sum(axis=0).argmax()
    labelled = (obs["perturbation"] == f"P{node + 1}").to_numpy()
    before = regression(latents[obs["perturbation"] == "control"], node, graph[:, node])
    after = regression(latents[labelled & obs["responder"]], node, graph[:, node])
    assert graph[:, node].any()
    assert before[0] == pytest.approx(screen.uns["weights"][graph[:, node], node], abs=0.05)
    assert after[0] == pytest.approx(gain * before[0], abs=0.06)
    assert after[1] == pytest.approx(variance * before[1], rel=0.12)
    assert latents[labelled & obs["responder"], node].mean() == pytest.approx(-1.5, abs=0.06)
    assert obs["responder"][labelled].mean() == pytest.approx(0.7, abs=0.03)


def test_a_pair_moves_both_of_its_programs():
    screen = simulate_screen(0, n_programs=2, n_pairs=1, n_genes=5, responders=(1, 1), mechanism="quadratic")
    pair = screen.obsm["latents"][screen.obs["perturbation"] == "P1+P2"]
    assert pair.mean(axis=0) == pytest.approx([-1.5, -1.5], abs=0.06)


def test_ambient_rna_refills_a_gene_that_was_knocked_out():
    def left(ambient):
        screen = simulate_screen(0, n_programs=1, n_genes=50, knockdown=1, responders=(1, 1), ambient=ambient)
        gene = screen.uns["perturbations"].index[0]
        return screen.to_df()[gene].groupby(screen.obs["responder"]).mean().pipe(lambda m: m[True] / m[False])

    assert left(0) == 0
    assert left(0.2) == pytest.approx(0.1 / 0.9, rel=0.1)


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_is_repeatable_and_keeps_its_truth_on_disk(name, tmp_path):
    options = PRESETS[name] | {"n_cells": 5, "most_cells": 6, "n_controls": 10, "n_genes": 40}
    simulate_screen(3, **options).write_h5ad(tmp_path / "screen.h5ad")
    stored, again = anndata.read_h5ad(tmp_path / "screen.h5ad"), simulate_screen(3, **options)
    assert (stored.X != again.X).nnz == 0
    assert stored.uns["perturbations"].equals(again.uns["perturbations"])


def test_thinning_plants_the_stated_fold_changes():
    controls = anndata.AnnData(np.random.default_rng(0).poisson(40, (3000, 40)).astype(np.float32))
    screen = thin_controls(controls, seed=1, n_programs=2)
    counts = screen.to_df()
    hit = counts[(screen.obs["perturbation"] == "P2") & screen.obs["responder"]].mean()
    change = np.log(hit / counts[screen.obs["perturbation"] == "control"].mean()).to_numpy()
    assert change == pytest.approx(-1.5 * screen.varm["loadings"][:, 1], abs=0.06)
    assert np.abs(change).max() > 0.3


@pytest.mark.parametrize("options", [{"n_pairs": 11}, {"ambient": 2}, {"n_cells": 0}, {"intervention": "x"}])
def test_impossible_designs_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        simulate_screen(**options)


def test_an_option_that_is_not_finite_is_refused():
    with pytest.raises(InputError, match="'depth' is wrong"):
        simulate("screen", depth="inf")
