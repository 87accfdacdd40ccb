"""The parts of a run. Each yields its rows as they come, and stops its processes when closed."""

import contextlib
import dataclasses
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from benchmark import limits, report
from benchmark.checking import check_answers, checks_of
from benchmark.contenders import LABELS, OTHER_SIDES, OURS, Machine, label_of
from benchmark.job import LOG_TAIL, Failure, Job, signal_family
from benchmark.race import Race
from benchmark.record import Record
from benchmark.workloads import WORKLOADS

from gpu_run.bandwidth import bandwidths
from gpu_run.results import Part, Results, Row, Status

Rows = Generator[Row, None, None]

ROOT = Path(__file__).parents[2]
CORES = len(os.sched_getaffinity(0))
SANITIZED = [
    "test/lazy/test_first_expression.py",
    "test/lazy/test_checks.py",
    "test/plan/test_fusion.py",
    "test/cuda/test_schedules.py",
    "test/plan/test_decoding.py",
    "test/integrations/test_models.py",
]
BANDWIDTH_TARGET = 0.8
CROWDED_WARM_UPS = (
    "These warm-ups shared the cores, and Inductor's had few threads each, so they cannot be "
    "compared. `python -m benchmark --workload NAME` warms each contender up alone."
)
CHOICES_HEAD = "option", "workload", "speed / the default's", "peak memory / the default's"
# Those that need most memory or take longest to compile start first.
SLOW_FIRST = ("gpt2_train", "llama_chat", "llama_chat_static", "efficientnet_train", "resnet_train")
# A rehearsal takes every step, but on few cases where there are many alike.
REHEARSED_RACE = ("bert_ragged", "tabular_train")
REHEARSED_CHOICES = ("lstm_train",)
# One of each kind of work, for the host's cores.
THREADED = ("bert_infer", "efficientnet_infer", "llama_chat", "resnet_train", "lstm_train")
REHEARSED_TESTS = ["test/lazy/test_checks.py", "-k", "host"]
REHEARSED_OPS = ["--op", "add", "sort", "nn.functional.layer_norm"]


def follow(command: Callable[[str], list[str]], **settings: str) -> Generator[Any, None, Row]:
    """Yields the JSON lines that a command adds to the file it is given. Returns how it ended."""
    with tempfile.TemporaryDirectory() as folder:
        lines, log = Path(folder) / "lines", Path(folder) / "log"
        lines.touch()
        with log.open("wb") as output, lines.open("rb") as reader:
            process = subprocess.Popen(
                command(str(lines)),
                cwd=ROOT,
                env=os.environ | {"OMP_NUM_THREADS": "1"} | settings,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
            try:
                unfinished, is_running = b"", True
                while is_running:
                    time.sleep(0.2)
                    is_running = process.poll() is None
                    *whole, unfinished = (unfinished + reader.read()).split(b"\n")
                    yield from map(json.loads, whole)
            finally:
                if process.poll() is None:
                    signal_family(process.pid, psutil.Process.kill)
                process.wait()
        tail = log.read_text(encoding="utf-8", errors="replace")[-LOG_TAIL:]
    return Row("the command as a whole", "failed" if process.returncode else "passed", tail)


def rows_of(lines: Generator[Any, None, Row], convert: Callable[[Any], Row]) -> Rows:
    with contextlib.closing(lines):
        try:
            while True:
                yield convert(next(lines))
        except StopIteration as end:
            if end.value.status == "failed":
                yield end.value


@dataclass
class Run:
    machine: Machine
    chosen: Sequence[str] | None  # workloads
    results: Results

    @property
    def is_rehearsal(self) -> bool:
        return self.machine.native != "cuda"

    def workloads(self, in_rehearsal: Sequence[str]) -> list[str]:
        names = self.chosen or (in_rehearsal if self.is_rehearsal else WORKLOADS)
        return [name for name in dict.fromkeys([*SLOW_FIRST, *WORKLOADS]) if name in names]

    def answers(self, part: Part) -> Rows:
        names = self.workloads(list(WORKLOADS))
        part.planned = [str(each) for name in names for each in checks_of(name, OURS, self.machine)]
        verdicts = []
        for verdict in check_answers(names, OURS, self.machine, CORES, seconds=240):
            verdicts.append(verdict)
            part.tables = report.markdown(["answers", ""], (each.cells() for each in verdicts))
            yield Row(str(verdict.check), "passed" if verdict.passed else "failed", verdict.detail)

    def _pytest(self, tool: Sequence[str], arguments: Sequence[str], **settings: str) -> Rows:
        pytest = [*tool, sys.executable, "-m", "pytest", "-q", "--tb=short", "-pno:cacheprovider"]
        # Under "loadgroup", a test that kills its worker would be given to the next one too.
        pytest += ["-p", "xdist.plugin", "--dist=load", "--max-worker-restart=100"]
        pytest += ["-p", "gpu_run.pytest_plugin", "--continue-on-collection-errors", *arguments]
        settings["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the host's own may be broken, or meddle
        lines = follow(lambda path: [*pytest, f"--outcomes={path}"], **settings)
        return rows_of(lines, lambda x: Row(**x))

    def tests(self, _part: Part) -> Rows:
        # The tests of other libraries need downloads.
        chosen = ["-m", "gpu", "--ignore", "test/integrations/test_libraries.py"]
        if self.is_rehearsal:
            yield from self._pytest([], ["--collect-only", *chosen])
            chosen = REHEARSED_TESTS
        yield from self._pytest([], [f"-n{max(2, CORES - 2)}", *chosen])

    def race(self, part: Part) -> Rows:
        timed = []
        # g++ would take minutes over kernels that NVRTC compiles in seconds.
        race = Race(self.machine, CORES + CORES // 4, seconds=240, cold=not self.is_rehearsal)
        names = self.workloads(REHEARSED_RACE)
        part.planned = [f"{name}, {LABELS['device']}" for name in names]
        for row in race.run(names, list(LABELS)):
            timed.append(row)
            part.tables = f"{report.summary(timed)}\n\n{CROWDED_WARM_UPS}"
            for contender, outcome in row.outcomes.items():
                label = f"{row.workload}, {LABELS[contender]}"
                if isinstance(outcome, Failure):
                    status: Status = "failed" if contender in ("eager", *OURS) else "noted"
                    yield Row(label, status, outcome.describe())
                else:
                    yield Row(label, "passed", data=dataclasses.asdict(outcome))

    def choices(self, part: Part) -> Rows:
        """Races each option's other side against the default, and checks its answers."""
        names = self.workloads(REHEARSED_CHOICES)
        entries = {
            name: [side for side, workloads in OTHER_SIDES.items() if name in workloads]
            for name in names
        }
        names = [name for name in names if entries[name]]
        part.planned = [f"{name}, {label_of(side)}" for name in names for side in entries[name]]
        cells = []
        race = Race(self.machine, CORES, seconds=240, cold=False)
        for row in race.run(names, ["device", *OTHER_SIDES]):
            name, default = row.workload, row.outcomes["device"]
            for side in entries[name]:
                label, other = f"{name}, {label_of(side)}", row.outcomes[side]
                if isinstance(default, Record) and isinstance(other, Record):
                    speed, memory = default.step / other.step, other.peak_mib / default.peak_mib
                    cells.append([side, name, f"{speed:.2f}", f"{memory:.2f}"])
                    part.tables = report.markdown(CHOICES_HEAD, cells)
                    yield Row(label, "passed", data=dataclasses.asdict(other))
                else:
                    failures = (each for each in (other, default) if isinstance(each, Failure))
                    yield Row(label, "failed", next(failures).describe())
        for verdict in check_answers(names, list(OTHER_SIDES), self.machine, CORES, seconds=240):
            yield Row(str(verdict.check), "passed" if verdict.passed else "failed", verdict.detail)

    def profiles(self, part: Part) -> Rows:
        with contextlib.closing(Job(functools.partial(bandwidths, self.machine))) as job:
            try:
                reading, copying = job.receive(120)
                part.tables = (
                    f"add_div_argmax reads {reading / 1e12:.2f} TB/s, {reading / copying:.0%} of "
                    "what a copy moves. profiles.md has each workload's kernels."
                )
                is_fast = self.is_rehearsal or reading >= BANDWIDTH_TARGET * copying
                yield Row("bandwidth", "passed" if is_fast else "failed", part.tables)
            except Failure as failure:
                yield Row("bandwidth", "failed", failure.describe())
        race = Race(self.machine, jobs=CORES, seconds=120, profile=True, cold=False)
        for row in race.run(self.workloads(REHEARSED_RACE[-1:]), OURS):
            for contender, outcome in row.outcomes.items():
                label = f"{row.workload}, {LABELS[contender]}"
                if isinstance(outcome, Failure):
                    yield Row(label, "failed", outcome.describe())
                elif isinstance(outcome, Record):
                    self.results.append("profiles.md", f"{report.breakdown(outcome)}\n")
                    yield Row(label, "passed", data=dataclasses.asdict(outcome))

    def threads(self, part: Part) -> Rows:
        """The cpu executor, on the host's cores."""
        part.planned = list(self.chosen or THREADED[-1 if self.is_rehearsal else 0 :])
        measured = []
        for name in part.planned:
            try:
                measured.append(
                    limits.limits_of(name, "tiny" if self.is_rehearsal else "small", 120)
                )
                part.tables = limits.table(measured)
                yield Row(name, "passed", data=dataclasses.asdict(measured[-1]))
            except Failure as failure:
                yield Row(name, "failed", failure.describe())

    def ops(self, _part: Part) -> Rows:
        def row_of(outcome: dict[str, Any]) -> Row:
            status: Status = (
                "skipped" if outcome["status"] == "known failure" else outcome["status"]
            )
            return Row(outcome["case"]["method"], status, outcome["detail"], outcome["fallbacks"])

        suite = [sys.executable, "-m", "op_suite", "--executor", self.machine.executor]
        suite += ["--dtype", "float32", "--test", "values", "--samples", "3"]
        suite += [] if self.is_rehearsal else ["--seconds", "60"]
        suite += REHEARSED_OPS if self.is_rehearsal else []
        plugin = str(ROOT / "torch_ort/device_plugin.py")
        return rows_of(
            follow(lambda path: [*suite, "--jsonl", path], TORCH_TEST_DEVICES=plugin), row_of
        )

    def sanitizer(self, _part: Part) -> Rows:
        # The tool sees an overrun only if each tensor is an allocation, which rules out captures.
        settings = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "TORCH_ORT_NO_CAPTURE": "1"}
        common = ["-n1", "-k", "not replayed"]
        if self.is_rehearsal:  # the tool refuses a program that never reaches a GPU
            yield from self._pytest([], [*common, *REHEARSED_TESTS], **settings)
        elif tool := shutil.which("compute-sanitizer"):
            with self.results.gathering("sanitizer.log") as folder:
                log = str(folder).replace("%", "%%") + "/%p.log"  # one for each process
                command = [tool, "--error-exitcode=1", "--report-api-errors=no", "--log-file", log]
                yield from self._pytest(command, [*common, "-m", "gpu", *SANITIZED], **settings)
        else:
            yield Row(
                "compute-sanitizer", "failed", "It is not on the PATH; the CUDA Toolkit has it."
            )


# The most valuable first, each with its seconds. It also gets what those before it have left.
PARTS: dict[str, tuple[Callable[[Run, Part], Rows], int]] = {
    "answers": (Run.answers, 150),
    "tests": (Run.tests, 120),
    "race": (Run.race, 310),
    "choices": (Run.choices, 180),
    "profiles": (Run.profiles, 150),
    "ops": (Run.ops, 180),
    "threads": (Run.threads, 120),
    "sanitizer": (Run.sanitizer, 210),
}
