import os
import pickle

import pytest

from tvm_cmsis_ext.codegen import workers


@pytest.fixture(autouse=True)
def two_cpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1}, raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)


def results(work, tasks, most=8, kind=str):
    with workers.spread(work, tasks, most, kind) as found:
        return list(found)


def test_tasks_of_one_kind_share_a_process_and_results_keep_their_order():
    tasks = [f"{number}, __import__('os').getpid()" for number in (1, 2, 1, 2)]
    numbers, pids = zip(*results(eval, tasks), strict=True)
    assert numbers == (1, 2, 1, 2) and pids[0] == pids[2] == os.getpid() != pids[1] == pids[3]
    assert {pid for _, pid in results(eval, tasks, most=1)} == {os.getpid()}


def test_an_error_in_another_process_is_raised_here():
    with pytest.raises(ValueError, match="'x'"):
        results(int, ["1", "2", "3", "x"])


def test_work_that_cannot_be_sent_is_done_here():
    def doubled(number):
        return 2 * number

    with pytest.raises((AttributeError, pickle.PicklingError)):
        pickle.dumps(doubled)
    assert results(doubled, [1, 2]) == [2, 4]
