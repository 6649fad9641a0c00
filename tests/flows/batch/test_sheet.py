"""Sheets as a facility writes them."""

import pytest

from crlflow import InputError
from crlflow.batch.jobs import Batch
from crlflow.batch.runner import find_jobs


@pytest.fixture
def jobs(tmp_path):
    def read(text, config=None, **flags):
        sheet = tmp_path / "sheets" / "screens.csv"
        sheet.parent.mkdir(exist_ok=True)
        sheet.write_bytes(text.encode())
        return find_jobs(Batch(sheet, tmp_path / "out", config, flags | {"cache": tmp_path / "cache"}))[0]

    return read


def test_a_sheet_from_excel_gives_the_settings_of_a_clean_one(jobs, tmp_path):
    clean = jobs("name,input,fdr,no_umap,sampler.steps\n007,raw/a.h5ad,0.05,true,40\n")
    excel = jobs(
        "\ufeffScreens of May;;;;;\r\n;;;;;\r\nName;Input ;FDR;No-UMAP;Sampler steps;Notes\r\n"
        "007 ;raw\\a.h5ad;0,05;TRUE;40;ask Kim\r\n#008;b.h5ad;;;;\r\n;;;;;to come\r\n;;;;;\r\n"
    )
    assert excel == clean
    (job,) = clean
    assert job.settings.inputs == (tmp_path / "sheets/raw/a.h5ad",)
    assert (job.settings.out, job.settings.fdr) == (tmp_path / "out/007", 0.05)
    assert (job.settings.no_umap, job.settings.sampler.steps) == (True, 40)


def test_a_cell_wins_over_a_flag_which_wins_over_the_file(jobs, tmp_path):
    config = tmp_path / "all.toml"
    config.write_text('seed = 1\nfdr = 0.2\nbatch = "lane"\n[sampler]\nadjusted = false\n')
    (tmp_path / "own.toml").write_text("fdr = 0.3")
    sheet = 'name,input,seed,batch,sampler.steps,config\na,x,3,"""""",50,\nb,x,,,,\nc,x,,,,../own.toml\n'
    a, b, c = (job.settings for job in jobs(sheet, config, seed="2"))
    assert (a.seed, a.batch, a.fdr, a.sampler.steps, a.sampler.adjusted) == (3, "", 0.2, 50, False)
    assert (b.seed, b.batch, b.sampler.steps) == (2, "lane", 100)
    assert (c.seed, c.fdr) == (2, 0.3)


def test_lanes_and_other_lists(jobs, tmp_path):
    (job,) = jobs('name,input,where,covariates,groups\na,1.h5; /data/2.h5,"day=7;line=a,b","s,g2m",g.csv\n')
    assert [str(path) for path in job.settings.inputs] == [f"{tmp_path}/sheets/1.h5", "/data/2.h5"]
    assert (job.settings.where, job.settings.covariates) == (("day=7", "line=a,b"), ("s", "g2m"))
    assert job.settings.groups == tmp_path / "sheets/g.csv"


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("../up,x,", "line 3: '../up' cannot be the name"),
        ("..,x,", "cannot be the name"),
        ("/etc,x,", "cannot be the name"),
        ("a" * 300 + ",x,", "cannot be the name"),
        ("Index.HTML,x,", "taken by the batch's index"),
        (",x,", "no name"),
        ("b,,", "no input"),
        ('b,x,"1,500"', "min_depth '1,500' is unclear"),
        ("b,x,1.500", "min_depth '1.500' is unclear"),
        ("b,x,n/a", "'min_depth' cannot be 'n/a'"),
    ],
)
def test_a_bad_row_fails_alone(jobs, row, problem):
    good, bad = jobs(f"name,input,min_depth\na,x,\n{row}\n")
    assert good.settings and not bad.settings
    assert problem in bad.problem


def test_names_that_would_share_a_folder_all_fail(jobs):
    found = jobs("name,input\nK562,x\nother,y\nk562,z\n")
    assert [bool(job.settings) for job in found] == [False, True, False]
    assert "2 screens are called" in found[0].problem


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("name,input,contrl", "Did you mean 'control'"),
        ("name,input,out", "DIR/name"),
        ("name,file,seed", "lacks 'input'"),
        ("name,input,min-depth,min_depth", "which are one"),
    ],
)
def test_a_bad_header_stops_the_batch(jobs, header, message):
    with pytest.raises(InputError, match=message):
        jobs(f"{header}\na,x,1\n")
