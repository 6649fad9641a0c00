import pytest
import torch

from crl_core import progress
from crlflow.tasks.parallel import fan_out, spreading


@pytest.mark.parametrize("workers", [1, 2])
def test_a_lone_fit_has_its_threads_and_an_item_one_however_many_workers(workers):
    before, heard = torch.get_num_threads(), []
    with spreading(workers, torch_threads=3), progress.listening(lambda *report: heard.append(report)):
        assert torch.get_num_threads() == 3
        assert fan_out(lambda _: torch.get_num_threads(), range(2), "items") == [1, 1]
        assert torch.get_num_threads() == 3
    assert torch.get_num_threads() == before
    assert heard == [("items", 1, 2), ("items", 2, 2)]
