from crlflow.bench import compare


def test_halves_of_papalexi_agree_unless_their_labels_are_shuffled(shared):
    found = compare.halves(shared, "Papalexi", compare.RANDOM, 0)
    assert found["tested"] >= 24 and found["differs"] == 0 and found["same"] >= 4
    assert found["moved_differs"] >= 5


def test_frangiehs_conditions_differ_in_the_interferon_pathway(shared):
    assert compare.two_conditions(shared)["crlflow compare"] == "5 of 5, and 0 others"
