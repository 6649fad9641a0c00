import numpy as np
import pytest

from crl_core.effects.checks import lopsided
from crl_core.programs import clustering, hierarchy
from crl_core.programs.checks import guide_conflict
from crl_core.programs.directions import Directions
from crl_core.programs.grouping import name_programs
from crl_core.programs.hierarchy import find_families
from crl_core.programs.profiles import Profiles
from crl_core.programs.signatures import Signatures
from crl_core.programs.structure import find_programs

D = 30
AXES = np.eye(D)


def noisy(shifts, cells=300, controls=1000, seed=0):
    rng, (n, d) = np.random.default_rng(seed), np.shape(shifts)
    cells = np.broadcast_to(cells, n)
    error = rng.normal(size=(n, d)) / np.sqrt(cells)[:, None] + rng.normal(size=d) / np.sqrt(controls)
    return Signatures(np.array(shifts) + error, d / cells, np.full((n, 1), controls**-0.5), np.ones(n, bool))


def structure(shifts, cells=300, asked=None, given=None, repeats=2, **fields):
    """With the labels in the order of the shifts. New experiments stand in for the resamples."""
    n, signatures = len(shifts), noisy(shifts, cells)
    names, none = [f"P{row}" for row in range(n)], np.zeros(n, bool)

    def resamples(axes):
        return (noisy(shifts, cells, seed=seed).without(axes) for seed in range(1, repeats + 1))

    known = {
        "redetection": np.ones(n),
        "only_own": none,
        "sure": none,
        "downstream": none,
        "tested": n,
    } | fields
    found = find_programs(
        Profiles(names, signatures, resamples, repeats, signatures.energy**0.5, **known), asked, given
    )
    return found, found.grouping.labels(names)


def same_groups(labels, truth):
    return len(set(zip(labels, truth, strict=True))) == len(set(labels)) == len(set(truth))


def test_cosines_are_unbiased_by_own_and_shared_noise():
    pair = np.arange(3)
    cosines = [
        noisy([AXES[0], 0.6 * AXES[0] + 0.8 * AXES[1], AXES[2]], 150, 150, s).cosines(pair, pair)[0]
        for s in range(300)
    ]
    assert np.mean(cosines, axis=0) == pytest.approx([1, 0.6, 0], abs=0.04)


def test_the_error_of_a_cosine_is_that_of_repeated_experiments():
    shifts = [10 * AXES[0], 0.75 * AXES[0] + 0.66 * AXES[1]]
    repeats = [noisy(shifts, 100, 10**6, seed) for seed in range(400)]
    cosines = [each.cosines(np.array([0]), np.array([1]))[0, 0] for each in repeats]
    assert np.std(cosines) == pytest.approx(np.mean([each.error_at(0.75)[1] for each in repeats]), rel=0.15)


def test_a_member_is_compared_with_its_program_without_it():
    signatures = noisy([2 * AXES[0], AXES[0] + AXES[1], -AXES[0], AXES[2]])
    cosines = next(Directions(signatures, np.array([0, 0, 0, 1])).cosines(np.arange(4)))[1]
    without = next(Directions(signatures, np.array([0, -1, 0, 1])).cosines(np.arange(4)))[1]
    assert cosines[1] == pytest.approx(without[1])
    assert cosines[3, 1] == 1


def test_opposite_and_weak_members_join_and_a_noisy_one_founds_nothing():
    found, labels = structure([3 * AXES[0], -2 * AXES[0], 0.3 * AXES[0], 1.5 * AXES[1], 0.25 * AXES[2]])
    assert labels.tolist() == [0, 0, 0, 1, -1]
    assert found.grouping.sign.tolist() == [1, -1, 1, 1]


def test_noisy_strangers_are_not_united_for_want_of_evidence():
    labels = structure(0.8 * np.eye(60)[:40])[1]
    assert len(set(labels[labels >= 0])) == np.sum(labels >= 0) > 30


def test_a_barely_clear_one_needs_a_second_to_found_a_program():
    # Each has the squared length that its noise gives on average, and 55 variances more. 45 make it clear.
    shifts = np.sqrt([400 + D, 55 + D, 55 + D, 55 + D])[:, None] * AXES[[0, 1, 1, 2]]
    signatures = Signatures(shifts, np.full(4, D), np.zeros((4, 1)), np.ones(4, bool))
    labels = clustering.Clustering.among(signatures, 1000, 0.75, 1).labels()
    assert labels[3] == -1 and same_groups(labels[:3], [0, 1, 1])


def test_one_that_surely_acts_stands_alone_only_while_the_model_has_room():
    shifts, sure = [2 * AXES[0], *np.zeros((3, D))], np.array([True, True, True, False])
    assert sorted(structure(shifts, sure=sure)[1]) == [-1, 0, 1, 2]
    assert structure(shifts, sure=sure, most=2)[1].tolist() == [0, -1, -1, -1]
    downstream = np.arange(4) == 2
    assert structure(shifts, sure=sure, downstream=downstream, most=2)[1].tolist() == [0, -1, 1, -1]


@pytest.mark.parametrize("held", [False, True], ids=["at once", "in parts"])
def test_many_uneven_programs_are_found_among_noise(monkeypatch, held):
    if held:
        monkeypatch.setattr(clustering, "MOST_COMPARED", 50)
        monkeypatch.setattr("crl_core.tables.BLOCK_ENTRIES", 2000)
    rng, truth = np.random.default_rng(1), np.r_[np.arange(600) % 60, np.full(300, -1)]
    shifts = (
        np.eye(80)[truth] * (rng.uniform(0.25, 2.5, 900) * rng.choice([-1, 1], 900) * (truth >= 0))[:, None]
    )
    found, labels = structure(shifts, rng.integers(30, 300, 900))
    assert len(found.grouping.names) == 60 and len(found.modelled.names) == 20
    placed = (labels >= 0) & (truth >= 0)
    assert placed.sum() > 520 and np.sum(labels[600:] >= 0) < 12
    assert len(set(zip(labels[placed], truth[placed], strict=True))) <= 63
    assert found.parts.mixed.sum() <= 6 and not found.shared.size


@pytest.mark.parametrize(("asked", "made"), [(1, 1), (2, 2), (3, 3), (4, 4), (9, 4)])
def test_an_exact_number_is_met_as_far_as_there_are_perturbations(asked, made):
    labels = structure([2 * AXES[0], AXES[0], 2 * AXES[1], 1.7 * AXES[1] + AXES[2]], asked=asked)[1]
    assert set(labels) == set(range(made))


def test_a_member_on_the_border_is_unstable():
    shifts = [2 * AXES[0]] * 2 + [2 * AXES[1]] * 3 + [0.7 * AXES[1] + 0.71 * AXES[2]]
    found = structure(shifts, repeats=30)[0].grouping
    stable = dict(zip(found.perturbations, found.stability, strict=True))
    assert stable["P0"] == stable["P1"] == 1
    assert 0.3 < stable["P5"] < 0.8 < stable["P2"]


SUMMED = [2 * AXES[0], AXES[0], 2.5 * AXES[1], 2 * AXES[2], 3 * AXES[0] - 4 * AXES[1]]


def test_a_sum_of_two_programs_is_a_member_of_both_and_is_not_modelled():
    found, labels = structure(SUMMED, repeats=10)
    assert same_groups(labels, [0, 0, 1, 2, 1])
    table = found.memberships([f"P{row}" for row in range(5)])
    own = {name: column[table["perturbation"] == "P4"].tolist() for name, column in table.items()}
    assert own["program"] == ["P2/P4", "P0/P1"] and own["sign"] == [-1, 1] and own["support"] == [1, 1]
    assert own["weight"] == pytest.approx([4 / 7, 3 / 7], abs=3 * own["se"][0]) and own["se"][0] < 0.04
    assert table["weight"][table["perturbation"] != "P4"].tolist() == [1] * 4
    assert sorted(found.modelled.perturbations) == ["P0", "P1", "P2", "P3"]


@pytest.mark.parametrize("sizes", [(1, 1, 1), (2, 2, 2), (2, 2, 3)])
@pytest.mark.parametrize("cells", [300, 3000])
def test_the_sum_and_not_its_parts_is_mixed_in_a_small_screen(sizes, cells):
    kind = np.repeat([0, 1, 2], sizes)
    found, labels = structure(np.array([AXES[0], AXES[1], AXES[0] + AXES[1]])[kind] * 1.5, cells)
    assert len(set(labels)) == 2 and same_groups(labels[kind < 2], kind[kind < 2])
    assert found.parts.mixed.tolist() == (kind == 2).tolist()


@pytest.mark.parametrize(("members", "overlap"), [(20, 0.0), (1, -0.45)])
def test_a_program_in_the_span_of_its_relatives_stays_a_program(members, overlap):
    second = overlap * AXES[0] + np.sqrt(1 - overlap**2) * AXES[1]
    between = (AXES[0] + second) / np.linalg.norm(AXES[0] + second) + 0.35 * AXES[2]
    kind = np.repeat([0, 1, 2], members)
    assert same_groups(structure(3 * np.array([AXES[0], second, between])[kind], 3000)[1], kind)


def test_a_misplaced_member_does_not_make_the_others_mixed():
    given = {"P0": "a", "P1": "a", "P2": "a", "P3": "b", "P4": "b"}
    found, _ = structure(2 * AXES[[0, 0, 1, 1, 1]], given=given)
    assert not found.parts.mixed.any() and abs(found.axes[0, 1]) < 0.1
    assert np.isnan(found.memberships(list(given))["support"]).all()


def test_unreplicated_rows_that_are_faintly_alike_do_not_gather_around_their_mean():
    shifts = 30 * (
        np.eye(60)[1:41] + np.r_[[1.15] * 4, [0.8] * 36][:, None] * np.eye(60)[np.r_[[0] * 4, [59] * 36]]
    )
    labels = structure(shifts, common=0.5, measurements=True)[1]
    assert len(set(labels[:4])) == 1 and len(set(labels[4:])) == 36


def test_a_given_program_stays_the_strongest():
    found, _ = structure(SUMMED, given={"P0": "a", "P1": "a", "P2": "b", "P4": "a"})
    table = found.memberships([f"P{row}" for row in range(5)])
    assert table["program"][table["perturbation"] == "P4"].tolist() == ["a"]
    assert found.parts.mixed[4] and "P4" in found.modelled.perturbations


@pytest.mark.parametrize("responses", [1, 2])
def test_shared_responses_glue_nothing(responses):
    rng, truth = np.random.default_rng(0), np.arange(60) % 10
    shifts = AXES[truth] + rng.uniform(0.5, 3, (60, responses)) @ AXES[-responses:]
    found, labels = structure(shifts)
    assert found.shared.shape[1] == responses
    assert len(set(zip(labels, truth, strict=True))) == len(set(labels)) <= 9 + responses
    assert (found.shared[:, 0] > 0).all() and len(set(found.family)) >= 9


def test_a_large_program_is_no_shared_response():
    rng, truth = np.random.default_rng(0), np.r_[np.zeros(60, int), 1 + np.arange(24) % 8]
    found, labels = structure(3 * AXES[truth] + rng.normal(0, 0.12, (84, D)))
    assert not found.shared.size and same_groups(labels, truth)


@pytest.mark.parametrize("compared", [500, 2])
def test_families_join_only_what_is_alike(monkeypatch, compared):
    monkeypatch.setattr(hierarchy, "MOST_COMPARED", compared)
    effects = np.array([AXES[0], AXES[1], AXES[2] - AXES[0], AXES[3], AXES[1] + AXES[4]])
    assert find_families(effects).tolist() == [0, 1, 0, 2, 1]


@pytest.mark.parametrize(
    ("second", "conflict"), [(0 * AXES[0], True), (AXES[1], True), (1.2 * AXES[0], False)]
)
def test_guides_conflict_when_one_fails_or_points_elsewhere(second, conflict):
    rng = np.random.default_rng(0)
    guides = [rng.normal(size=(200, D)) + shift for shift in (2 * AXES[0], second)]
    assert bool(guide_conflict(np.vstack(guides), np.repeat(["a", "b"], 200), 0.0)) == conflict


def test_batches_are_lopsided_only_beyond_chance():
    assert lopsided(np.array([95, 5, 0]), np.array([300, 300, 300]))
    assert not lopsided(np.array([1, 0, 0] * 20), np.full(60, 3))


def test_names_are_short_distinct_and_never_the_gene_column():
    members = [["A", "B"], ["A/B"], ["gene"], ["A_VERY_LONG_TARGET", "ANOTHER_LONG_ONE", "C"]]
    assert name_programs(members) == ["A/B", "A/B program", "gene program", "A_VERY_LONG_TARGET (+2)"]
