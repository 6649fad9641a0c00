"""The verdict on a good screen, on copies that are spoiled in one way each, and where little can be said."""

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import crlflow
from crlflow.bench import quality as bench
from crlflow.data.vocabulary import Screen
from crlflow.tasks.quality import Quality

DESIGN = {"n_programs": 4, "n_active": 8, "n_inert": 4, "n_cells": 150, "n_controls": 400, "n_genes": 100}
DESIGN |= {"n_guides": 3, "n_batches": 3, "knockdown": 0.8, "depth": 600}


def good(**changes):
    screen = crlflow.simulate("screen", seed=3, **DESIGN | changes)
    obs = screen.obs.filter(["perturbation", "guide", "batch"]).astype(str)
    return anndata.AnnData(sparse.csr_array(screen.X), obs, screen.var[[]])


@pytest.fixture
def judge(stages):
    return lambda screen, **settings: stages(screen, "quality", **settings)["quality"].load(Quality)


def test_a_good_screen_passes_but_not_what_it_cannot_show(judge):
    found = judge(good())
    assert found.verdict == "pass" and found.having("not run") == ["guide calling"]
    assert list(found.table)[:3] == ["check", "value", "verdict"] and found.table["value"].isna().sum() == 1
    assert min(found.measures[name].value for name in ("guide agreement", "replicate agreement")) > 0.9


@pytest.mark.parametrize("spoil", [name for name in bench.SPOILS if name != "25 cells a target"])
def test_a_spoiled_copy_fails_its_check(judge, spoil):
    change, check = bench.SPOILS[spoil]
    found = judge(change(good(), np.random.default_rng(1)), perturbation="perturbation")
    cells = ["cells a guide", "cells a target"]
    beside = {"depth a cell": ["genes a cell"], "cells a guide": cells, "guide calling": cells}
    beside["guide agreement"] = ["knockdown", "detectable effects"]
    assert check in found.having("fail") and check in found.statement
    assert set(found.having("fail")) <= {check, *beside.get(check, ["knockdown"])}
    assert found.verdict == ("fail" if "shuffled" in spoil or "dealt" in spoil else "mixed")


def test_agreement_of_nothing_is_no_pass(judge):
    found = judge(good(n_active=0, n_inert=12, knockdown=0))
    assert found.verdict == "fail" and {"guide agreement", "replicate agreement"} <= {
        *found.having("not run")
    }


def test_a_replicate_that_does_half_as_much_agrees_at_four_fifths_despite_noise(judge):
    """2 a.b / (a.a + b.b) with a = b / 2. Without the correction for noise it would be about 0.6."""
    rng, labels = (
        np.random.default_rng(0),
        np.repeat(["control", *"ABCDEFGHIJKLMNOPQRST"], [2000] + [60] * 20),
    )
    replicate, code = rng.permutation(len(labels)) % 2, pd.factorize(labels)[0]
    shifts = np.vstack([np.zeros(20), 2.5 * np.eye(20)])
    values = rng.normal(size=(len(labels), 20)) + shifts[code] / (1 + replicate[:, None])
    obs = pd.DataFrame({"perturbation": labels, "flask": replicate.astype(str)}).rename(index=str)
    found = judge(anndata.AnnData(values, obs), replicate="flask")
    assert found.measures["replicate agreement"].value == pytest.approx(0.8, abs=0.06)
    assert {"depth a cell", "genes a cell", "knockdown"} <= {*found.having("not run")}


def test_guides_of_a_dropped_target_count_and_two_in_a_cell_are_no_third(judge):
    screen = good()
    obs, (first, second) = screen.obs, sorted(set(screen.obs["perturbation"]) - {"control"})[:2]
    own = sorted(set(obs["guide"][obs["perturbation"] == second]))
    obs.loc[obs.index[obs["perturbation"] == second][:5], "guide"] = "|".join(own[:2])
    found = judge(screen[(obs["perturbation"] != first) | (obs.groupby("guide").cumcount() < 4)].copy())
    details = found.table.set_index("check")["detail"]
    assert f"3 of {len(set(good().obs['guide']))} guides have under 20 cells" in details["cells a guide"]
    assert f"{first} (all 3)" in details["cells a guide"] and f"{first} (12)" in details["cells a target"]
    assert found.measures["targets tested"].value == pytest.approx(11 / 12)


def test_knockdown_goes_by_the_stated_direction(judge):
    assert judge(good(), direction="up").measures["knockdown"].value == 0
    assert judge(good(), direction="down").measures["knockdown"].value == pytest.approx(8 / 12)


def test_a_good_context_does_not_hide_a_bad_one(judge):
    halves = {"fine": good(), "mixed up": bench.shuffle(good(), np.random.default_rng(0))}
    found = judge(anndata.concat(halves, label="state", index_unique="_"), context="state")
    effects = found.measures["detectable effects"]
    assert effects.verdict == "fail" and "In mixed up: 0 of 12" in effects.detail


def test_a_screen_with_effects_only_when_stimulated_has_not_failed(judge):
    stimulated, resting = good(), good()
    controls = np.flatnonzero(resting.obs["perturbation"] == "control")
    means = resting.X[controls].toarray().mean(axis=0)
    resting.X = sparse.csr_array(np.random.default_rng(0).poisson(means, resting.shape).astype(np.float32))
    both = anndata.concat({"stimulated": stimulated, "resting": resting}, label="state", index_unique="_")
    found = judge(both, context="state")
    assert found.verdict == "mixed" and "effects in some contexts" in found.statement


def test_cells_without_a_context_are_no_fault_of_the_guide_calling(stages):
    screen = good(n_cells=300, n_controls=800)
    screen.obs["state"] = np.resize(["a", "b", None, None, None], len(screen))
    found = stages(screen, "quality", context="state")
    assert found["ingest"].load(Screen).receipt.dropped_cells == {"no context": len(screen) * 3 // 5}
    assert "guide calling" in found["quality"].load(Quality).having("not run")


def planted(shifts, guides=3, cells=40):
    """Each row of `shifts` is a guide's, in log2 fold changes. Every three in turn have one target."""
    rng, guide = (
        np.random.default_rng(0),
        np.repeat(np.arange(-1, len(shifts)), [600] + [cells] * len(shifts)),
    )
    counts = rng.poisson(8 * 2 ** np.vstack([shifts, 0 * shifts[0]])[guide]).astype(np.float32)
    labels = pd.Series(guide // guides).map("G{}".format).mask(guide < 0, "control")
    obs = pd.DataFrame({"perturbation": labels, "guide": labels + "_g" + (guide % guides).astype(str)})
    return anndata.AnnData(counts, obs.rename(index=str), pd.DataFrame(index=[f"G{n}" for n in range(100)]))


def test_one_strong_control_does_not_speak_for_a_scrambled_library(judge):
    shifts = np.random.default_rng(1).normal(0, 0.2, (30, 100)) * (np.arange(100) >= 10)
    shifts[:3] = 8 * shifts[0]
    found = judge(planted(shifts))
    assert found.verdict == "fail" and found.measures["guide agreement"].value < 0.25
    assert "in different ways: G1, G2, G3 and 6 more" in " ".join(found.weaknesses)


def test_agreement_on_a_shift_that_all_targets_share_is_no_pass(judge):
    shift = np.where(np.arange(100) >= 90, 1.0, 0)
    found = judge(planted(np.tile(shift, (30, 1)))[:, 10:].copy())
    assert found.verdict == "undecided" and "guide agreement" in found.having("pass")
    assert any(line.startswith("Check the controls") and "G9" in line for line in found.weaknesses)


def test_a_modest_rise_asks_for_the_direction(judge):
    screen = planted(np.repeat(np.eye(10, 100), 3, axis=0) * np.log2(1.6))
    assert "for 10, which counts only with --direction up" in judge(screen).measures["knockdown"].detail
    assert judge(screen, direction="up").measures["knockdown"].value == 1


def test_a_summary_without_noise_is_undecided(judge):
    screen = good()
    means = np.log1p(screen.to_df()).groupby(screen.obs["perturbation"]).mean()
    found = judge(
        anndata.AnnData(means, pd.DataFrame({"perturbation": means.index}, means.index.rename(None)))
    )
    assert found.verdict == "undecided" and set(found.table["verdict"]) == {"not run"}
    assert "0 of 11 checks" in found.statement


def test_papalexi_passes_and_its_weak_points_are_named(shared, judge):
    found = judge(shared / "papalexi2021.h5ad")
    said = " ".join(found.weaknesses)
    assert found.verdict == "pass" and "16 of 25 targets are not measured" in said
    assert "7 of 107 guides have under 20 cells" in said and "SPI1 (all 4)" in said
