"""The tools that judge the device must not let a fault through."""

import signal

from benchmark.record import Record
from op_suite.pool import run_all


def test_a_crash_costs_only_its_own_task():
    tasks = [signal.SIGCHLD, signal.SIGKILL, signal.SIGURG]  # the first and the last are ignored
    results = run_all(signal.raise_signal, tasks, 1, lambda task, how: (task, how))
    assert list(results) == [None, (signal.SIGKILL, "its process ended with status -9"), None]


def test_the_benchmark_notices_a_wrong_answer():
    def record(last):
        return Record("work", "contender", [], [], 1, 0, [[2.0, -4.0], [1.0, last]])

    agreements = [
        record(last).agrees_with(record(3.0), 1e-3) for last in (3.003, 3.01, float("nan"))
    ]
    assert agreements == [True, False, False]
