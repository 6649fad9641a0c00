import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import crlflow
from crl_core.errors import InputError
from crl_core.simulation.experiments import Design, simulate
from crlflow.bench.programs import COMPLEXES
from crlflow.data.simulated.screens import simulate_screen
from crlflow.tasks.programs import Programs
from crlflow.tasks.programs.given import given_groups


def partition(members):
    return {frozenset(rows["perturbation"]) for _, rows in members.groupby("program")}


def learn(stages, source, **settings):
    return stages(source, until="programs", **settings)["programs"].load(Programs)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A chain of three programs, each hit by three knockdowns, some of them the other way."""
    screen = simulate_screen(
        4, n_programs=3, edge_probability=1, n_active=9, n_inert=1, n_cells=200, n_controls=500, n_genes=250,
        opposite=0.5, knockdown=0.95, n_batches=2, n_guides=2,
    )  # fmt: skip
    path = tmp_path_factory.mktemp("planted") / "screen.h5ad"
    screen.write_h5ad(path)
    return path, screen.uns["perturbations"].rename_axis("perturbation").reset_index()


def test_programs_and_signs_are_recovered(stages, planted):
    path, truth = planted
    programs = learn(stages, path)
    assert partition(programs.members) == partition(truth.query("program >= 0"))
    members = programs.members.merge(truth[["perturbation", "shift"]])
    assert (members["sign"] == -1).any()
    for name, rows in members.groupby("program"):
        assert name.startswith(rows["perturbation"].iloc[0])
        assert rows["sign"].tolist() == np.sign(rows["shift"] * rows["shift"].iloc[0]).tolist()
    assert min(programs.stability.values()) > 0.9
    assert not programs.checks
    assert not programs.warnings


@pytest.mark.parametrize("number", [2, 5])
def test_the_number_can_be_set(stages, planted, number):
    programs = learn(stages, planted[0], programs=number)
    assert (len(programs.names), len(programs.members)) == (number, 9)
    assert ("fits its program poorly" in [check for _, check, _ in programs.checks]) == (number == 2)


def test_more_programs_than_dimensions_draw_a_warning(stages):
    label = np.repeat(["control", "A", "B", "C"], 60)
    shifts = np.repeat([[0, 0], [3, 0], [0, 3], [3, 3]], 60, axis=0)
    obs = pd.DataFrame({"perturbation": label}).rename(index=str)
    screen = AnnData(np.random.default_rng(0).normal(shifts), obs=obs)
    assert "in the 2 dimensions" in learn(stages, screen, scale="continuous", programs=3).warnings[0]


def test_given_groups_replace_the_learned_ones(stages, planted, tmp_path):
    path, truth = planted
    a, b, c, a2 = truth["perturbation"][:4]
    inert, groups = truth["perturbation"].iloc[-1], tmp_path / "groups.csv"
    groups.write_text(f"perturbation,program\n{a},x\n{a2},x\n{b},mixed\n{c},mixed\n{inert},idle\nTYPO,x\n")
    programs = learn(stages, path, groups=groups)
    assert programs.names == ["x", "mixed"]
    assert partition(programs.members) == {frozenset({a, a2}), frozenset({b, c})}
    assert programs.stability["mixed"] < programs.stability["x"]
    assert all(name in " ".join(programs.warnings) for name in ("TYPO", inert, truth["perturbation"][4]))

    groups.write_text(f"perturbation,program\n{inert},idle\n")
    assert learn(stages, path, groups=groups).names == []
    groups.write_text("perturbation,program\nTYPO,x\n")
    with pytest.raises(InputError, match="names none of this screen's perturbations"):
        learn(stages, path, groups=groups)


def test_given_groups_may_be_spelled_otherwise_and_leave_members_out(stages, planted, tmp_path):
    path, truth = planted
    name, groups = truth["perturbation"][0], tmp_path / "groups.csv"
    groups.write_text(f"perturbation,program\n{name.lower()},x\n")
    programs = learn(stages, path, groups=groups)
    assert programs.members["perturbation"].tolist() == [name]
    assert programs.stability["x"] > 0.9


def test_a_spelling_is_matched_only_if_it_can_mean_one_perturbation(tmp_path):
    singles, groups = ["NKX2-5", "Abc", "ABC", "E1_12"], tmp_path / "groups.csv"
    groups.write_text("perturbation,program\nNkx2.5,x\nABC,y\nabc,x\nE11_2,x\n")
    assert given_groups(groups, singles, singles)[0] == {"NKX2-5": "x", "ABC": "y", "abc": "x", "E11_2": "x"}
    groups.write_text("perturbation,program\nNkx2.5,x\nNKX2-5,y\n")
    with pytest.raises(InputError, match="in two ways"):
        given_groups(groups, singles, singles)


def test_a_double_hit_and_a_dead_guide_are_flagged(stages):
    screen = simulate_screen(
        1, n_programs=2, n_active=4, n_pairs=6, n_cells=300, n_controls=900, n_genes=200, edge_probability=0
    )
    label = screen.obs["perturbation"].astype(str).replace({"P1+P2": "Both"})
    screen.obs["guide"] = label + "_a"
    dead = label.index[label == "control"][:200]
    label[dead], screen.obs.loc[dead, "guide"] = "P1", "P1_dead"
    screen.obs["perturbation"] = label
    checks = learn(stages, screen[~label.str.contains("+", regex=False)].copy()).checks
    assert {row[:2] for row in checks} == {
        ("Both", "hits several programs"),
        ("P1", "guides disagree"),
    }


def test_knockdowns_without_consequence_do_not_crowd_the_graph(stages):
    screen = simulate_screen(2, n_programs=2, n_active=4, n_inert=30, n_cells=60, n_genes=200)
    counts, label = screen.to_df(), screen.obs["perturbation"].astype(str)
    quiet = counts.loc[:, ~screen.varm["loadings"].any(axis=1)].mean().nlargest(30).index
    for name, gene in zip(screen.uns["perturbations"].index[4:], quiet, strict=True):
        counts.loc[label == name, gene] //= 4
        label = label.replace({name: gene})
    programs = learn(stages, AnnData(counts, obs=label.to_frame()))
    assert {frozenset({"P01", "P03"}), frozenset({"P02", "P04"})} <= partition(programs.members)
    assert len(programs.names) <= 4
    assert sum(check == "only its own gene moved" for _, check, _ in programs.checks) >= 28


@pytest.mark.parametrize(
    "design",
    [
        Design(nodes=8, samples=500, dimension=20),
        Design(intervention="shift", samples=500, dimension=20),
        Design(mechanisms="quadratic", samples=2000, dimension=20),
    ],
    ids=["variances only", "shifts along edges", "a parent's variance moves its child's mean"],
)
def test_interventions_on_different_nodes_stay_apart(stages, design):
    data = simulate(design, 1).data
    labels = np.array(["control", *(f"N{node}" for node in range(design.nodes))])[data.environment]
    screen = AnnData(data.values, obs=pd.DataFrame({"perturbation": labels}).rename(index=str))
    assert len(learn(stages, screen, scale="continuous").names) == design.nodes


def test_nothing_active_gives_no_program(stages):
    programs = learn(
        stages, simulate_screen(0, n_active=0, n_inert=1, n_cells=20, n_controls=20, n_genes=23, depth=50)
    )
    assert programs.names == []
    assert programs.members.empty


def test_papalexi_has_the_interferon_program_apart_from_smad4(stages, shared):
    program = learn(stages, shared / "papalexi2021.h5ad").members.set_index("perturbation")["program"]
    assert program["IFNGR1"] == program["IFNGR2"] == program["JAK2"] == program["STAT1"]
    assert program[["JAK2", "IRF1", "SMAD4"]].nunique() == 3


def test_the_three_lights_are_three_programs(stages, shared):
    assert sorted(learn(stages, shared / "light_tunnel.csv", scale="continuous").names) == [
        "blue",
        "green",
        "red",
    ]


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """More programs than one model takes, of which some perturbations act on two."""
    screen = simulate_screen(
        1, n_programs=24, edge_probability=0.04, n_active=96, n_inert=8, n_cells=60, n_controls=1000,
        n_genes=800, strength=(1.5, 2.5), two_programs=0.1,
    )  # fmt: skip
    out = tmp_path_factory.mktemp("many")
    return screen, crlflow.analyse(
        screen,
        out / "out",
        cache=out / "cache",
        no_track=True,
        no_umap=True,
        progress=False,
        intervention="hard",
    )


def test_programs_beyond_the_model_have_members_genes_and_values(many):
    screen, result = many
    truth, program = screen.uns["perturbations"], result.perturbations.set_index("perturbation")["program"]
    pure = truth.query("program >= 0 and second < 0")["program"]
    planted = pure.groupby(program).agg(set)
    assert len(planted) == 24 and (planted.map(len) == 1).all()
    names = list(result.programs.columns[1:])
    assert names == list(result.hierarchy["program"]) == list(result.cells.uns["programs"])
    assert result.hierarchy["modelled"].tolist() == [True] * 20 + [False] * 4
    for column, name in enumerate(names[20:], 20):
        (node,) = planted[name]
        assert (
            np.corrcoef(result.cells.obsm["X_crl"][:, column], screen.obsm["latents"][:, node])[0, 1] < -0.6
        )
        assert np.corrcoef(result.programs[name], screen.varm["loadings"][:, node])[0, 1] < -0.5
    assert set(result.edges["kind"]) <= {"ancestral"}
    assert "The first 20 were modelled" in result.summary["trust"]["programs"]
    assert (
        result.report.read_text().count('<details class="family"')
        == result.hierarchy["family"].nunique()
        < 24
    )


def test_memberships_name_both_programs_and_the_strongest_first(many):
    screen, result = many
    truth, table = screen.uns["perturbations"], result.memberships
    program = result.perturbations.set_index("perturbation")["program"]
    node = truth.query("second < 0")["program"].groupby(program).median()
    found = set(zip(table["perturbation"], table["program"].map(node), strict=True))
    planted = {pair for column in ("program", "second") for pair in truth[column].items() if pair[1] >= 0}
    assert len(found ^ planted) <= 4 < (truth["second"] >= 0).sum()
    strongest = table.loc[table.groupby("perturbation")["weight"].idxmax()].set_index("perturbation")[
        "program"
    ]
    assert strongest.equals(program[strongest.index])
    assert table.groupby("perturbation")["weight"].sum().to_numpy() == pytest.approx(1, abs=1e-4)


def test_a_shared_response_is_named_and_glues_nothing(tmp_path):
    screen = simulate_screen(
        1,
        n_programs=7,
        edge_probability=0,
        n_active=28,
        n_cells=100,
        n_genes=300,
        strength=(1, 2),
        stress=1.5,
    )
    result = crlflow.analyse(
        screen, tmp_path / "out", cache=tmp_path / "cache", no_track=True, no_umap=True, progress=False
    )
    table = result.perturbations.set_index("perturbation")
    assert screen.uns["perturbations"]["program"].groupby(table["program"]).nunique().tolist() == [1] * 7
    assert table["shared_response"].min() > 0.4 and "share a response" in repr(result)
    shared = pd.read_csv(result.directory / "shared.csv")
    assert np.corrcoef(shared["shared_1"], screen.varm["stress"][:, 0])[0, 1] > 0.7


def test_the_yeast_complexes_are_whole_and_apart(stages, shared):
    programs = learn(stages, shared / "kemmeren2014.h5ad")
    groups = partition(programs.members)
    homes = [{group for group in groups if group & set(members)} for members in COMPLEXES.values()]
    assert [len(home) for home in homes] == [1, 1, 1] and len(set.union(*homes)) == 3
    assert max(map(len, set.union(*homes))) <= 12 and programs.shared


def test_activators_and_inhibitors_stay_together_among_many_perturbations(stages):
    screen = simulate_screen(
        1, n_programs=4, edge_probability=0, n_active=160, n_cells=100, n_genes=300, opposite=0.3
    )
    assert len(learn(stages, screen).names) == 4
