import pytest

from crl_core.benchmarks.lscale import default_trial
from crlflow import keys
from crlflow.bench.pairs import simulation
from crlflow.bench.runner import Bench
from crlflow.settings.running import Running


@pytest.mark.parametrize("file", ["single_cells", "shallow_decoder"], ids=["stage", "method"])
def test_an_edit_repeats_the_trials_that_run_the_pipeline_and_no_other(tmp_path, monkeypatch, file):
    bench = Bench("quick", None, None, (), Running(cache=tmp_path), None)
    before = [bench._ref(trial, {"seed": 0}) for trial in (simulation, default_trial)]
    digest = keys._file_digest
    monkeypatch.setattr(keys, "source_digest", keys.source_digest.__wrapped__)
    monkeypatch.setattr(keys, "_file_digest", lambda path: digest(path) + "!" * (path.stem == file))
    assert bench._ref(simulation, {"seed": 0}) != before[0]
    assert bench._ref(default_trial, {"seed": 0}) == before[1]
