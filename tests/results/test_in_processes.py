"""The processes that write a large sweep's folders."""

import multiprocessing
import os
import signal

import pytest

from launcher.comparison.in_processes import map_in_processes
from launcher.problems import Failure


@pytest.mark.parametrize(("count", "processes"), [(0, 0), (5, 1), (17, 3), (103, 5)])
def test_results_keep_their_order(count, processes):
    results = map_in_processes(lambda item: (item, os.getpid()), range(count))
    assert [item for item, _ in results] == [*range(count)] and len({pid for _, pid in results}) == processes


@pytest.mark.parametrize(
    ("fault", "error"), [(lambda: os.kill(os.getpid(), signal.SIGKILL), Failure), (lambda: os.stat("gone"), OSError)]
)
def test_a_worker_that_fails_or_is_killed_ends_the_whole(fault, error):
    before = multiprocessing.active_children()
    with pytest.raises(error):
        map_in_processes(lambda item: item == 30 and fault(), range(50))
    assert set(multiprocessing.active_children()) <= set(before)


def test_a_workers_error_says_where_it_was_raised():
    with pytest.raises(ZeroDivisionError) as caught:
        map_in_processes(lambda item: 1 / (item - 30), range(50))
    assert "test_in_processes.py" in caught.value.__notes__[0]
