import pytest

from disagg_transfer import testing
from disagg_transfer.runner.batches import JobList
from disagg_transfer.runner.calls import explain


@pytest.mark.parametrize(
    ("mistake", "hint"),
    [
        (list, "only if its role sets `batch`"),
        (len, "only if"),
        (lambda job: JobList([job]).inputs, "gets a list of jobs"),
    ],
)
def test_a_handler_that_disagrees_with_batch_is_told_so(mistake, hint):
    with pytest.raises((TypeError, AttributeError)) as raised:
        mistake(testing.job({}))
    explain(raised.value)
    assert hint in str(raised.value)
