import pandas as pd

from crlflow.bench import power


def test_a_pilot_of_papalexi_predicts_what_other_cells_find(shared, monkeypatch):
    monkeypatch.setitem(power.SCREENS, "Papalexi", (power.PAPALEXI, {}, (0.08, 0.27)))
    predicted = power.forecast(shared, "Papalexi", seed=0)["cases"]
    calls = power.thinned(shared, "Papalexi", seed=0)["calls"]
    called = pd.MultiIndex.from_frame(predicted[power.CASE]).isin(pd.MultiIndex.from_frame(calls))
    open_ = predicted["chance"].between(0.2, 0.9)
    assert open_.sum() > 30 and abs(predicted["chance"][open_].mean() - called[open_].mean()) < 0.15
    assert called[predicted["chance"] > 0.9].mean() > 0.9 > 0.2 > called[predicted["chance"] < 0.2].mean()
