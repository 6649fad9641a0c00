"""The stage `network`, from counts to the files, on a planted network and on other people's data."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import crlflow
from crlflow.bench import networks
from crlflow.data.vocabulary import Screen
from crlflow.tasks.network import GeneNetwork
from crlflow.tasks.programs import Programs

RUN = {"no_track": True, "no_umap": True, "workers": 1, "progress": False}
TARGETS = ["TOP", "MID", "END", "LONE", "NEXT", "RARE", "SIDE"]


def planted(labels=TARGETS, chain=True, cells=240, seed=0):
    """TOP activates MID, which represses END. Each of the three drives 15 other genes.

    One of RARE's guides also silences SIDE, all of NEXT's silence LONE beside it, and TOP raises a gene that
    has half of all molecules.
    """
    rng = np.random.default_rng(seed)
    label = np.repeat(["control", *labels], [3 * cells, *[cells] * len(labels)])
    guide = rng.integers(0, np.where(label == "control", 9, 3))
    hit = rng.random(len(label)) < 0.8

    def own(gene):
        return np.where(hit & np.isin(label, [gene, f"{gene}_KD"]), -2, 0) + hit * (label == f"{gene}_OE")

    top = own("TOP") + rng.normal(0, 0.1, len(label))
    mid = own("MID") + 0.6 * chain * top + rng.normal(0, 0.1, len(label))
    end = own("END") - 0.5 * chain * mid + rng.normal(0, 0.1, len(label))
    logs = np.zeros((len(label), 100))
    logs[:, :6] = np.column_stack(
        [top, mid, end, own("LONE") + chain * own("NEXT") / 2, own("NEXT"), own("RARE")]
    )
    logs[:, 6] = own("SIDE") - 2 * ((label == "RARE") & (guide == 0))
    for first, activity in zip((10, 25, 40), (top, mid, end), strict=True):
        logs[:, first : first + 15] = activity[:, None] * np.resize([0.5, -0.4], 15)
    logs[:, 5], logs[:, 99] = logs[:, 5] - 6, np.log(100) - top / 2
    counts = rng.poisson(6 * np.exp(logs + rng.normal(0, 0.2, (len(label), 1)))).astype("f")
    obs = {"perturbation": label, "guide": [f"{name}_g{n}" for name, n in zip(label, guide, strict=True)]}
    var = pd.DataFrame(
        {"chromosome": "chr1", "start": 1e6 * np.arange(100)}, [*TARGETS, *(f"g{n}" for n in range(93))]
    )
    var.loc["NEXT", "start"] = var.loc["LONE", "start"] + 700
    return ad.AnnData(counts, obs=pd.DataFrame(obs).rename(index=str), var=var)


@pytest.fixture(scope="module")
def result(cache, tmp_path_factory):
    return crlflow.analyse(planted(), tmp_path_factory.mktemp("network"), cache=cache, **RUN)


def test_the_planted_network_is_found_and_none_of_the_traps(result):
    edges = result.network
    assert list(edges.columns) == ["source", "target", "weight", "support", "q_value", "kind"]
    assert {(e.source, e.target, np.sign(e.weight), e.kind) for e in edges.itertuples()} == {
        ("TOP", "MID", 1, "direct"),
        ("MID", "END", -1, "direct"),
        ("TOP", "END", -1, "ancestral"),
    }
    assert (edges["support"] == 1).all() and set(result.perturbations["direction"]) == {"down"}
    trust = result.summary["trust"]["network"]
    assert "no measured RNA" in trust and "rests on one guide" in trust and "within 10 kb" in trust
    assert result.summary["calibration"] == {"splits": 20, "failed": 0, "widening": 1}
    assert list(result.checks.query("check.str.startswith('too rare')")["perturbation"]) == ["RARE"]
    assert "The network between genes" in result.report.read_text()


def test_pure_shifts_give_edges_between_programs(cache, tmp_path):
    groups = tmp_path / "groups.csv"
    groups.write_text("perturbation,program\nTOP,top\nMID,mid\nEND,end\n")
    edges = crlflow.analyse(planted(TARGETS[:3]), tmp_path / "out", groups=groups, cache=cache, **RUN).edges
    assert list(edges.columns)[-2:] == ["kind", "evidence"] and edges["evidence"].str.contains("means").all()
    signs = {(edge.source, edge.target): np.sign(edge.weight) for edge in edges.itertuples()}
    assert signs.pop(("top", "end"), -1) == -1 and signs == {("top", "mid"): 1, ("mid", "end"): -1}


def test_an_empty_network_says_why_and_what_to_perturb(stages):
    found = stages(planted(TARGETS[:3], chain=False), "network")["network"].load(GeneNetwork)
    assert found.edges.empty and "would have needed a change of" in found.verdict
    assert "also perturb genes that these do change, such as g" in found.verdict


def test_opposite_perturbations_share_a_program_with_opposite_signs(stages):
    screen = planted(["TOP_KD", "TOP_OE", "MID_KD"])
    # Too much of a factor need not mirror too little of it.
    is_up = (screen.obs["perturbation"] == "TOP_OE").to_numpy()
    screen.X[is_up, 60:90] = np.random.default_rng(0).poisson(4 * screen.X[is_up, 60:90])
    run = stages(screen, "network")
    members = run["programs"].load(Programs).members.set_index("perturbation").loc[["TOP_KD", "TOP_OE"]]
    assert members["program"].nunique() == 1 and members["sign"].sum() == 0
    assert not any("pairs" in warning for warning in run["ingest"].load(Screen).warnings)
    edges = run["network"].load(GeneNetwork).edges
    assert edges[["source", "target"]].to_numpy().tolist() == [["TOP", "MID"]] and edges["weight"][0] > 0


def test_each_context_has_its_own_network(cache, tmp_path):
    parts = {"on": planted(TARGETS[:3], cells=120), "off": planted(TARGETS[:3], False, 120, 1)}
    screen = ad.concat(parts, label="signal", index_unique="-")
    found = crlflow.analyse(screen, tmp_path, context="signal", cache=cache, **RUN)
    assert found.network["context"].tolist() == ["on"] * 3
    assert list(found.edges.columns)[-2:] == ["evidence", "context"] and set(found.edges["context"]) <= {"on"}


def test_the_interferon_pathway_and_a_network_of_other_people_are_found(shared):
    found = networks.textbook(shared, "Frangieh, IFNg")
    assert int(found["known edges called"].split()[0]) >= 32 and found["backwards"] == 0
    figures = networks.against_truth(shared / "networks", "dream4_1", {"scale": "continuous"})
    assert (
        figures["average precision"] > figures["difference of means"] + 0.15
        and figures["on a true path"] > 0.93
    )


def test_mutants_whose_own_genes_rise_are_not_taken_for_activations(stages, shared):
    found = stages(shared / "angeles2018.h5ad", "network")["network"].load(GeneNetwork)
    edge = found.edges.set_index(["source", "target"]).loc["egl-9", "rhy-1"]
    assert edge["weight"] < 0 and edge["support"] == 1 and "own RNA rises" in " ".join(found.warnings)
