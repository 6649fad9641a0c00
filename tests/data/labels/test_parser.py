import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crl_core.errors import InputError
from crlflow.data.labels.parser import parse_labels

GENES = [
    "KLF1",
    "SET",
    "NKX2-1",
    "NKX2-5",
    "HLA-A",
    "NTRK1",
    "NT5E",
    "WT1",
    "C19orf26",
    "ZAP70",
    "Eif4g1",
    "MT-CO1",
]


def conditions(labels, **options):
    parsed = parse_labels(labels, **options)
    return [parsed.condition(label) for label in labels]


@pytest.mark.parametrize(
    ("expected", "options"),
    [
        ({"control": "control", "SET": "SET", "KLF1": "KLF1", "SET_KLF1": "KLF1+SET"}, {}),
        ({"control": "control", "DDIT3_pDS263": "DDIT3", "ATF6_pBA586": "ATF6"}, {}),
        (
            {"ctrl": "control", "A+ctrl": "A", "ctrl+A": "A", "B+A": "A+B", "A + B": "A+B", "C;B|A": "A+B+C"},
            {},
        ),
        (
            {
                "NegCtrl10_NegCtrl0__NegCtrl10_NegCtrl0": "control",
                "HOXC13_NegCtrl0__HOXC13_NegCtrl0_2": "HOXC13",
                "NegCtrl0_KLF1__NegCtrl0_KLF1": "KLF1",
                "KLF1_MAP2K6__KLF1_MAP2K6": "KLF1+MAP2K6",
            },
            {"genes": {"MAP2K6"}},
        ),
        ({"": "control", "A": "A", "B,A": "A+B", "nan": ""}, {"control": ""}),
        ({"": "", "NT": "control", "A": "A"}, {}),
        ({"ZAP70_1": "ZAP70", "ZAP70_2": "ZAP70", "ZAP70_1|ZAP70_2": "ZAP70", "NT_1": "control"}, {}),
        ({"TFAM_+_60145205.23-P1P2": "TFAM", "TFAM_+_1.23-P1,P2|TFAM_-_2.23-P1,P2": "TFAM"}, {}),
        ({"A_+_1.23-P1P2_B_-_2.23-P1": "A+B", "A": "A", "B": "B", "non_targeting_00012": "control"}, {}),
        (
            {
                "IFNGR2g1": "IFNGR2",
                "STAT5Ag3": "STAT5A",
                "NTg7": "control",
                "Atg5": "Atg5",
                "Eif4g1": "Eif4g1",
            },
            {},
        ),
        ({"sgTP53_1": "TP53", "sg_MYC_2": "MYC", "sgNT-3": "control", "JUN-sg2": "JUN"}, {}),
        ({"NKX2-1": "NKX2-1", "NKX2-5": "NKX2-5", "HLA-A": "HLA-A", "HLA-B": "HLA-B"}, {"level": "guides"}),
        (
            {"RAB1A-1": "RAB1A", "HS2-B": "HS2", "NKX2-1-2": "NKX2-1", "Non-Targeting-5": "control"},
            {"level": "guides"},
        ),
        (
            {"lib_v2_MYC-A": "MYC", "lib_v2_CPQ_+_9.23": "CPQ", "lib_v2_non-targeting_01": "control"},
            {"level": "guides"},
        ),
        (
            {"NTRK1": "NTRK1", "NT5E": "NT5E", "WT1": "WT1", "NTS": "NTS", "CNTRL": "CNTRL", "NT": "control"},
            {},
        ),
        (
            dict.fromkeys(
                ["nan", "None", "*", "multiple", "unassigned", "no_reads_found", "NT+nan", "nan_nan"], ""
            ),
            {},
        ),
        ({"dose_1": "dose_1", "dose_2": "dose_2", "enh_1": "enh_1", "PERT": "PERT"}, {}),
        ({"IL2_10": "IL2_10", "IL2_100": "IL2_100", "TNF_10": "TNF_10"}, {"genes": {"IL2", "TNF"}}),
        ({"IFNG_6": "IFNG_6", "IFNG_24": "IFNG_24"}, {"genes": {"IFNG"}}),
        ({"IL2_1": "IL2", "peak_3051": "peak_3051", "[]": ""}, {"genes": {"IL2"}}),
        ({"IL2-10": "IL2-10", "IL2-100": "IL2-100"}, {"genes": {"IL2"}}),
        ({"KLF1.1": "KLF1", "KLF1.2": "KLF1", "SET.1": "SET", "NT.1": "control"}, {"level": "guides"}),
        (dict.fromkeys(["No Call", "no reads found", "NotAssigned", "No_sgRNA", "multiple guides"], ""), {}),
        ({"['B', 'A']": "A+B", 'c("A", "NT")': "A", "['NT']": "control"}, {}),
        ({"chr2:1,000-2,000(+)": "chr2:1,000-2,000(+)"}, {}),
        ({"Rosa26_1": "control", "A+Rosa26_2": "A"}, {"control": "Rosa26"}),
        ({"AAVS1_1": "control", "PERK_1": "EIF2AK3"}, {"mapping": {"AAVS1": "control", "PERK": "EIF2AK3"}}),
        ({"TSS1_1": "TSS1_1", "TSS1_2": "TSS1_2"}, {"level": "targets"}),
        (
            {"KLF1_KO": "KLF1_KO", "KLF1_OE": "KLF1_OE", "TP53_WT": "TP53_WT", "WT": "control"},
            {"genes": {"KLF1", "TP53"}},
        ),
        ({"ctrl": "control", "KLF1_ctrl": "KLF1", "KLF1_SET": "KLF1+SET"}, {"genes": {"SET"}}),
        ({"CD4+": "CD4+", "positive_control": "positive_control", "negative_control": "control"}, {}),
        ({"cd3": "control", "cd3+ly": "ly", "cd3icam": "cd3icam"}, {"control": "cd3"}),
        ({"1": "control", "10": "10", "2": "2"}, {"control": "1"}),
        ({"NT": "control", "CTRL": "CTRL", "CTRL+A": "A+CTRL", "A+ctrl": "A"}, {"control": "NT"}),
        ({"NTg1": "control", "NTg2": "NTg2", "control": "control (other)"}, {"control": "NTg1"}),
        ({"NTg1": "control", "safe_harbor": "control", "A": "A"}, {"control": "nt,safe_harbor"}),
        (
            {
                "x1": "A",
                "x2": "control",
                "x1|x3": "A+B",
                "odd one": "A+B",
                "x4": "",
                "x2|x4": "",
                "nan": "nan",
            },
            {
                "mapping": {
                    "x1": "A",
                    "x2": "Non-Targeting",
                    "x3": "B",
                    "odd one": "B+A",
                    "x4": "",
                    "nan": "nan",
                }
            },
        ),
    ],
)
def test_spellings(expected, options):
    assert dict(zip(expected, conditions(list(expected), **options), strict=True)) == expected


@pytest.mark.parametrize("measured", [set(), {"KLF1", "Klf1", "Kras", "Myc"}])
@pytest.mark.parametrize(
    "guides",
    [
        {"KLF1_enh1": ["KLF1_enh1"], "KLF1_enh2": ["KLF1_enh2"], "control": ["NT_1"]},
        {"KLF1_reg1": ["KLF1_reg1"], "KLF1_reg2": ["KLF1_reg2"], "KLF1": ["KLF1_A", "KLF1_sgB", "KLF1_g3"]},
        {"KLF1_enh1": ["KLF1_enh1_1", "KLF1_enh1_2"], "KLF1_enh2": ["KLF1_enh2_g1"], "SET": ["SET_1"]},
        {"KLF1_KO": ["KLF1_KO_1", "KLF1_KO_2"], "KLF1_OE": ["KLF1_OE_1"], "control": ["NT_1"]},
        {"KLF1-enh-1": ["KLF1-enh-1"], "KLF1-enh-2": ["KLF1-enh-2"], "SET": ["SET-1", "SET-2"]},
        {"Peak_1": ["Peak_1"], "Peak_2": ["Peak_2"], "KLF1": ["KLF1_1"], "SET": ["SET_1"]},
        {"KLF1": ["KLF1_HGLibA_0001", "KLF1_HGLibB_0002"], "SET": ["SET_Brunello1", "SET_Brunello2"]},
        {"Klf1": ["Klf1g1", "Klf1g2", "Klf1g3"], "Atg5": ["Atg5"], "Atg7": ["Atg7"], "Stat1": ["Stat1"]},
        {"Myc": ["Mycg1", "Mycg2"], "Kras": ["Krasg1", "Krasg2"], "Eif4g1": ["Eif4g1g1"]},
        {"Myc": ["Mycsg1", "Mycsg2"], "Kras": ["Krassg1"], "control": ["NTsg1"]},
        {name: [name] for name in ("Eif4g1", "Eif4g2", "Stag1", "Stag2", "Rag1", "Rag2", "Irf9", "Jun")},
    ],
)
def test_guides_are_siblings_only_if_they_share_a_target_whether_or_not_it_is_measured(guides, measured):
    expected = {guide: target for target, siblings in guides.items() for guide in siblings}
    assert conditions(list(expected), genes=measured, level="guides") == list(expected.values())


@pytest.mark.parametrize(
    "guide",
    [
        *("ONE_NON-GENE_SITE_7", "ONE_INTERGENIC_SITE_21", "non_genic_2", "intergenic_chr1_1234567"),
        *("intergenic_A", "CTRL_intergenic_1", "safe_harbour_AAVS1_2", "sgAAVS1_2", "Rosa26-g1", "safe_12"),
        "Non-Targeting_Human_0001",
    ],
)
def test_a_negative_control_is_one_alone_and_a_filler_beside_a_target(guide):
    labels = [guide, "NO_SITE_1", "SAFB_1", f"SAFB_2|{guide}"]
    assert conditions(labels, genes={"SAFB"}) == ["control", "control", "SAFB", "SAFB"]


def test_control_guides_of_a_kind_that_is_not_chosen_are_siblings():
    labels = ["NO_SITE_1", "intergenic_1", "intergenic_2"]
    assert conditions(labels, control="NO_SITE") == ["control", "intergenic", "intergenic"]


@pytest.mark.parametrize(
    ("labels", "doubt"),
    [
        (["SET_KLF1", "KLF1"], "may be pairs"),
        (["A/B", "A", "B"], "may be pairs"),
        (["Stat1_Irf9", "Stat1"], "may be pairs"),
        (["A+", "A"], "may be pairs"),
        (["MYC_24", "MYC_6"], "guides of one gene"),
        (["Non-Targeting_pool_1", "ctrl"], "look like controls"),
        (["pos_ctrl", "ctrl"], "look like controls"),
        (["Klf1", "KLF1"], "letter case"),
        (["8-Mar"], "spreadsheet"),
        (["nan"], "also names of genes"),
    ],
)
def test_a_doubtful_label_is_warned_of(labels, doubt):
    (warning,) = parse_labels(labels, genes={"nan", "MYC"}).warnings
    assert doubt in warning and repr(labels[0]) in warning


def test_cells_without_a_call_cannot_be_made_the_controls():
    with pytest.raises(InputError, match="never controls"):
        parse_labels(["unassigned", "A"], control="unassigned")


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    sets=st.lists(st.lists(st.sampled_from(GENES), max_size=4), min_size=1, max_size=8),
    joiner=st.sampled_from(["+", "_", ",", "|", ";", " + "]),
    control=st.sampled_from(["ctrl", "control", "NT", "non-targeting", "Non_Targeting", "NegCtrl0", "NTC"]),
    ending=st.sampled_from(["", "_1", "_g2", "-sg3", "_pDS263", "_-_60145205.23-P1P2"]),
    fill=st.booleans(),
    data=st.data(),
)
def test_any_spelling_of_any_targets_reads_back(sets, joiner, control, ending, fill, data):
    parts = [[gene + ending for gene in genes] + [control] * (fill or not genes) for genes in sets]
    labels = [joiner.join(data.draw(st.permutations(row))) for row in parts]
    expected = ["+".join(sorted(set(genes))) or "control" for genes in sets]
    assert conditions(labels, genes=set(GENES)) == expected
    assert conditions(expected, genes=set(GENES)) == expected


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.lists(st.sampled_from([*"AB1_+-,|; .*/", "sg", "g", "ctrl", "nan", "NT", "é"]), max_size=7))
)
def test_any_text_parses_alike_in_any_order_and_only_control_words_make_controls(rows):
    labels = ["".join(row).strip() for row in rows]
    parsed = parse_labels(labels)
    assert parsed.targets == parse_labels(labels[::-1]).targets
    assert all("ctrl" in label or "NT" in label for label in parsed.controls)
    assert all(all(targets) for targets in parsed.targets.values() if targets)
