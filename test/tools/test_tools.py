"""The tools that judge the device must not let a fault through."""

import json
import os
import signal

import psutil
from benchmark.contenders import EMULATED
from gpu_run import parts
from gpu_run.__main__ import run_part
from gpu_run.results import Part, Results, Row
from op_suite.pool import run_all


def test_a_crash_costs_only_its_own_task():
    tasks = [signal.SIGCHLD, signal.SIGKILL, signal.SIGURG]  # the first and the last are ignored
    results = run_all(signal.raise_signal, tasks, 1, lambda task, how: (task, how))
    assert list(results) == [None, (signal.SIGKILL, "its process ended with status -9"), None]


def run_of(folder, name):
    part = Part(name)
    return parts.Run(EMULATED, None, Results(folder, "a test", [part])), part


def test_the_gpu_run_names_each_failure_and_outlives_a_crash(tmp_path, monkeypatch):
    tests = tmp_path / "test_made_up.py"
    tests.write_text(
        "import os\n"
        "def test_fails(): assert 1 + 1 == 3\n"
        "def test_crashes(): os.abort()\n"
        "def test_hangs(): os.system('sleep 8')\n"
        "def test_passes(): assert os.getpid()\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(parts.ROOT / "tools"), prepend=os.pathsep)
    monkeypatch.setattr(parts, "REHEARSED_TESTS", [str(tests), "--seconds-per-test=2"])
    run, part = run_of(tmp_path, "tests")
    run_part(run, part, 600)
    rows = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert sorted((row["name"].rpartition("::")[2], row["status"]) for row in rows) == [
        ("test_crashes", "failed"),
        ("test_fails", "failed"),
        ("test_hangs", "failed"),
        ("test_passes", "passed"),
        ("the command as a whole", "failed"),
    ]
    assert "assert 1 + 1 == 3" in (tmp_path / "failures.txt").read_text()
    assert "test_fails`: assert (1 + 1) == 3" in (tmp_path / "report.md").read_text()
    assert not run.results.is_green


def test_a_part_that_runs_out_of_time_keeps_its_rows_and_leaves_no_process(tmp_path, monkeypatch):
    def slow(_run, part):
        part.planned = ["never reached"]
        script = 'sleep 600 & echo "{\\"name\\": \\"$!\\", \\"status\\": \\"passed\\"}" >"$0"; wait'
        return parts.rows_of(
            parts.follow(lambda path: ["sh", "-c", script, path]), lambda x: Row(**x)
        )

    monkeypatch.setitem(parts.PARTS, "slow", (slow, 0))
    run, part = run_of(tmp_path, "slow")
    run_part(run, part, 3)
    row, missing = part.rows
    assert (missing.name, missing.status) == ("never reached", "failed")
    assert (part.state, run.results.is_green) == ("out of time", False)
    assert "| slow | out of time |" in (tmp_path / "report.md").read_text()
    sleeper = int(row.name)
    assert not psutil.pid_exists(sleeper) or psutil.Process(sleeper).status() == "zombie"


def test_the_sanitizers_logs_become_one_file(tmp_path):
    results = Results(tmp_path, "", [])
    with results.gathering("sanitizer.log") as folder:
        for process in range(20):
            (folder / f"{process:02}.log").write_text(str(process))
    assert (tmp_path / "sanitizer.log").read_text().split() == [*map(str, range(20))]
    assert len([*tmp_path.iterdir()]) == 5
