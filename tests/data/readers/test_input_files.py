from crlflow.data.readers.input_files import files_read


def test_a_cell_ranger_folder_is_known_by_the_files_that_are_read(tmp_path):
    read = ["filtered_feature_bc_matrix.h5", "crispr_analysis/protospacer_calls_per_cell.csv"]
    (tmp_path / "crispr_analysis").mkdir()
    for name in [*read, "possorted_genome_bam.bam"]:
        (tmp_path / name).touch()
    assert files_read(tmp_path) == files_read(tmp_path / read[0]) == [tmp_path / name for name in read]
