from crl_core.programs.finding import name_programs


def test_names_are_short_distinct_and_never_the_gene_column():
    members = [["A", "B"], ["A/B"], ["gene"], ["A_VERY_LONG_TARGET", "ANOTHER_LONG_ONE", "C"]]
    assert name_programs(members) == ["A/B", "A/B program", "gene program", "A_VERY_LONG_TARGET (+2)"]
