"""A contender's process, as the benchmark sees it."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmark.record import LAPS, READY, WARM_UP_STEPS, Record

CACHES = "TORCH_ORT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"


def onnx_kernel_seconds(folder: Path, steps: int) -> dict[str, float]:
    """From ONNX Runtime's traces. A session that ran only during the warm-up is left out."""
    seconds: dict[str, float] = defaultdict(float)
    for trace in folder.glob("onnxruntime*.json"):
        runs = defaultdict(list)
        for event in json.loads(trace.read_text(encoding="utf-8")):
            if event["name"].endswith("_kernel_time"):
                runs[event["name"], event["args"]["op_name"]].append(event["dur"] / 1e6)
        for (_, op), durations in runs.items():
            if len(durations) > WARM_UP_STEPS:
                seconds[op] += statistics.mean(durations[2:]) * round(len(durations) / steps)
    return seconds


class Process:
    """Starts to warm up at once, with empty caches, and then waits to be timed."""

    def __init__(self, workload: str, contender: str, profile: bool) -> None:
        self.workload, self.contender = workload, contender
        self._temporary = tempfile.TemporaryDirectory()
        self._folder = Path(self._temporary.name)
        settings = {name: str(self._folder / name) for name in CACHES}
        if profile:
            settings["TORCH_ORT_PROFILE_DIR"] = str(self._folder)
        arguments = map(str, (workload, contender, profile, self._folder / "record.json"))
        with (self._folder / "errors").open("wb") as errors:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmark.measure", *arguments],
                env=os.environ | settings,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )

    def wait_until_warm(self) -> None:
        for line in self._process.stdout or ():
            if line.strip() == READY:
                return

    def time(self, steps_per_lap: int) -> Record | None:
        """With 0 steps, it chooses their number. If it fails, this prints why."""
        self._process.communicate(f"{steps_per_lap}\n")
        with self._temporary:
            if self._process.returncode != 0:
                print((self._folder / "errors").read_text(encoding="utf-8"), file=sys.stderr)
                return None
            record = Record(**json.loads((self._folder / "record.json").read_bytes()))
            steps = WARM_UP_STEPS + LAPS * record.steps_per_lap
            record.kernels |= onnx_kernel_seconds(self._folder, steps)
        print(f"{self.workload} on {self.contender}: {record.step * 1e3:.2f} ms", file=sys.stderr)
        return record
